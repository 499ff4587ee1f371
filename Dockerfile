# kajitori with PostgreSQL and Temporal support, for workers and servers alike. compose.yaml runs it.
FROM python:3.11-slim AS build
RUN pip install --no-cache-dir "uv>=0.13,<0.14"
ENV UV_PROJECT_ENVIRONMENT=/opt/kajitori UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1
WORKDIR /source
# The dependencies have a layer of their own, which a change to the code does not rebuild.
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --extra temporal --no-install-project
COPY README.md LICENSE ./
COPY src src
RUN uv sync --frozen --no-dev --extra temporal --no-editable

FROM python:3.11-slim
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home kajitori && install -d -o kajitori -g kajitori -m 700 /data /cache
COPY --from=build /opt/kajitori /opt/kajitori
ENV PATH=/opt/kajitori/bin:$PATH KAJITORI_HOME=/data KAJITORI_CACHE=/cache
WORKDIR /app
# Put your own agents here.
COPY examples/fleet.py ./
USER 10001
ENTRYPOINT ["kajitori"]
CMD ["--help"]
