# Commits the changelog on a new release branch. If the changelog does not name the version, the
# file is unstaged and the earlier branch is checked out again. In this folder:
#   onceward plan run release.yaml --key 2.0 --input repo=/path/to/repo --input version=2.0
name: release
description: Commits the changelog on a new release branch.
inputs:
  repo: { type: string, description: The repository's path. }
  version: { type: string }
  base: { type: string, default: main }
locks: ["repo:{{ inputs.repo }}"]
steps:
  - id: nothing_staged
    tool: git__git_status
    arguments: { repo_path: "{{ inputs.repo }}" }
    expect: "!result.content[0].text.contains('Changes to be committed')"

  - id: branch # The server has no tool that deletes a branch, so this has no undo.
    tool: git__git_create_branch
    arguments:
      repo_path: "{{ inputs.repo }}"
      branch_name: "release-{{ inputs.version }}"
      base_branch: "{{ inputs.base }}"

  - id: switch
    tool: git__git_checkout
    arguments: { repo_path: "{{ inputs.repo }}", branch_name: "release-{{ inputs.version }}" }
    undo:
      tool: git__git_checkout
      arguments: { repo_path: "{{ inputs.repo }}", branch_name: "{{ inputs.base }}" }

  - id: stage
    tool: git__git_add
    arguments: { repo_path: "{{ inputs.repo }}", files: [CHANGELOG.md] }
    undo:
      tool: git__git_reset
      arguments: { repo_path: "{{ inputs.repo }}" }

  - id: review
    tool: git__git_diff_staged
    arguments: { repo_path: "{{ inputs.repo }}" }
    expect: "result.content[0].text.contains('+## ' + inputs.version)"

  - id: commit
    tool: git__git_commit
    arguments: { repo_path: "{{ inputs.repo }}", message: "Release {{ inputs.version }}" }
