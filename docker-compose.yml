# A fleet on one machine. Copy .env.example to .env first; docs/how-to/fleet.md has the rest.
name: panoptes

x-role: &role
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    redis: { condition: service_healthy }
  healthcheck: &beating
    # A worker or writer touches this file each time that Redis takes its heartbeat.
    test: ["CMD-SHELL", "find /tmp/heartbeat -newermt '-15 seconds' | grep -q ."]
    interval: 10s
    start_period: 30s

x-environment: &environment
  PANOPTES_BROKER: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  PANOPTES_BEAT_FILE: /tmp/heartbeat

x-worker: &worker
  <<: *role
  stop_grace_period: 10m # calls in flight are paid for, so they get time to land
  volumes: ["spool:/spool"]

services:
  redis:
    image: redis:8
    restart: unless-stopped
    # The password goes by standard input, since any user of the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec docker-entrypoint.sh redis-server - <<END
        requirepass "$$REDISCLI_AUTH"
        save ""
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s

  writer:
    <<: *role
    command: ["writer", "/study"]
    user: ${STUDY_OWNER:-1000:1000}
    environment: *environment
    volumes: ["${STUDY:-./study}:/study"]

  # Each worker is given its own provider's key, and no other.
  sim:
    <<: *worker
    command: ["worker", "--provider", "sim"]
    environment:
      <<: *environment
      SIM_BASE_URL: http://simulator:8400/v1
    depends_on:
      redis: { condition: service_healthy }
      simulator: { condition: service_healthy }

  anthropic:
    <<: *worker
    profiles: ["anthropic"]
    command: ["worker", "--provider", "anthropic"]
    environment:
      <<: *environment
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
      ANTHROPIC_BASE_URL: ${ANTHROPIC_BASE_URL:-}

  openai:
    <<: *worker
    profiles: ["openai"]
    command: ["worker", "--provider", "openai"]
    environment:
      <<: *environment
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
      OPENAI_BASE_URL: ${OPENAI_BASE_URL:-}

  flower:
    <<: *role
    command: ["flower", "--host", "0.0.0.0"]
    environment:
      <<: *environment
      PANOPTES_FLOWER_LOGIN: ${PANOPTES_FLOWER_LOGIN:?set it to USER:PASSWORD in .env}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *beating
      test: ["CMD", "python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"]

  simulator:
    build: .
    init: true
    command: ["simulate", "--host", "0.0.0.0", "--port", "8400", "--latency", "0.5"]
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8400/')"]
      interval: 2s
      start_period: 30s

  mongo:
    image: mongo:8
    profiles: ["archives"]
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongo:/data/db"]
    healthcheck:
      test: ["CMD", "mongosh", "--quiet", "--eval", "db.adminCommand('ping')"]
      interval: 10s

  s3:
    image: chrislusf/seaweedfs:4.18
    profiles: ["archives"]
    command: ["server", "-s3", "-dir=/data", "-ip.bind=0.0.0.0", "-master.telemetry=false"]
    environment:
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:-local}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:-local}
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      test: ["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:9333/cluster/status"]
      interval: 10s

volumes:
  spool:
  mongo:
  s3:
