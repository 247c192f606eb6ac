# In this folder, with the `mcp` package installed:
#   onceward plan run open.yaml --input first=12 --input second=34 --input third=56
name: open-safe
description: Dials a combination and opens the safe.
inputs:
  first: { type: integer }
  second: { type: integer }
  third: { type: integer }
locks: [dial] # Nobody turns the dial between two steps.
steps:
  - id: first
    tool: safe__turn
    arguments: { direction: right, to: "{{ inputs.first }}" }
  - id: second
    tool: safe__turn
    arguments: { direction: left, to: "{{ inputs.second }}" }
  - id: third
    tool: safe__turn
    arguments: { direction: right, to: "{{ inputs.third }}" }
  - id: pull
    tool: safe__pull
  - id: look
    tool: safe__door
    expect: result.structuredContent.open
