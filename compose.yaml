# A fleet on one machine: PostgreSQL, Temporal, three workers and the HTTP API. See docs/postgresql.md.
name: kajitori

x-kajitori: &kajitori
  build: .
  init: true
  restart: unless-stopped
  env_file: .env # the model and its key
  environment:
    KAJITORI_DB: postgresql://kajitori@postgres/kajitori
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    KAJITORI_SECRET: ${KAJITORI_SECRET:?set it in .env, to 32 random characters or more}
    KAJITORI_TOKENS: ${KAJITORI_TOKENS:?set it in .env, to a token and its user}
    TEMPORAL_ADDRESS: temporal:7233
  volumes:
    - cache:/cache
  depends_on:
    postgres:
      condition: service_healthy
    temporal:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); assert c.getresponse().status == 200
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  postgres:
    image: pgvector/pgvector:0.8.1-pg18
    restart: unless-stopped
    environment:
      POSTGRES_USER: kajitori
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    shm_size: 256mb
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP: at its first start the image runs a passing server on the socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kajitori]
      interval: 5s
      start_period: 60s

  # The development server: one process, one file and no passwords, so its port is not published.
  temporal:
    image: temporalio/temporal:1.9.1
    restart: unless-stopped
    command: >-
      server start-dev --headless --ip 0.0.0.0 --db-filename /home/temporal/temporal.db
      --sqlite-pragma journal_mode=WAL --sqlite-pragma synchronous=NORMAL
    volumes:
      - temporal:/home/temporal
    healthcheck:
      test: [CMD, temporal, operator, cluster, health, --address, "127.0.0.1:7233"]
      interval: 5s
      start_period: 60s

  worker:
    <<: *kajitori
    command: worker fleet.py --health 8000 --drain-seconds 20
    # Longer than the drain and the wait for effects that are under way when it ends.
    stop_grace_period: 2m
    deploy:
      replicas: 3

  serve:
    <<: *kajitori
    command: serve fleet.py --host 0.0.0.0 --port 8000
    stop_grace_period: 30s
    ports:
      - "127.0.0.1:8000:8000"

volumes:
  postgres:
  temporal:
  cache:
