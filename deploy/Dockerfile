# From the project's root: docker build --file deploy/Dockerfile --tag onceward .

FROM python:3.11-slim AS build
ARG EXTRAS=postgres,otel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/onceward && /opt/onceward/bin/pip install --no-cache-dir ".[$EXTRAS]"

FROM python:3.11-slim
# tini passes signals on, and reaps what a stdio server leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/onceward onceward \
    && install --directory --owner onceward --mode 700 /var/lib/onceward
COPY --from=build /opt/onceward /opt/onceward
COPY deploy/config/onceward.toml /etc/onceward/
ENV PATH=/opt/onceward/bin:$PATH ONCEWARD_CONFIG=/etc/onceward/onceward.toml
USER 10001
WORKDIR /var/lib/onceward
VOLUME /var/lib/onceward
EXPOSE 8080
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8080'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "onceward"]
# Without [auth], this address is refused.
CMD ["serve", "--http", "0.0.0.0:8080"]
