#!/bin/sh
# Asks the retrieval service a question. Start it first, in this folder:
#   onceward serve --http 8000
# Arguments go to curl: try --http2-prior-knowledge.
id=$(python3 -c 'import uuid; print(uuid.uuid4())')
curl --silent --show-error "$@" "${GATEWAY:-http://127.0.0.1:8000}/v1/rag/query" \
    --header 'Content-Type: application/json' --data @- <<PACKET
{
  "context_id": "$id",
  "timestamp": "$(date -u +%Y-%m-%dT%H:%M:%SZ)",
  "source": "ask-1.0",
  "payload": {"query": "When does a refund arrive?", "top_k": 1}
}
PACKET
