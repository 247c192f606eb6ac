# Two replicas on PostgreSQL, behind nginx. See docs/deploy.md.

x-replica: &replica
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  env_file: .env  # The password, and the variables that onceward.toml names.
  environment:
    ONCEWARD_LEDGER: postgresql://onceward@postgres/onceward
  volumes:
    - ./config:/etc/onceward:ro  # The folder, since editors replace a file when they save it.
    - state:/var/lib/onceward
  networks: [default, ledger]
  depends_on:
    postgres:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 30s  # Keep it well above `stop_within`.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  replica1: *replica
  replica2: *replica

  nginx:
    image: nginx:stable
    ports: ["127.0.0.1:8080:8080"]  # This machine only, until there is TLS.
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on:
      replica1:
        condition: service_healthy
      replica2:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 30s

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: onceward
      POSTGRES_PASSWORD: ${PGPASSWORD:?Put a password in deploy/.env, as docs/deploy.md shows}
    volumes:
      - ledger:/var/lib/postgresql/data
    networks: [ledger]
    healthcheck:
      # Over TCP, since the image first runs a passing server that has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=onceward]
      interval: 2s
      retries: 30
    restart: unless-stopped

networks:
  ledger:
    internal: true

volumes:
  ledger:
  state:
