FROM python:3.13-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY panoptes panoptes
COPY workers workers
COPY specs specs
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --create-home --uid 1000 panoptes \
    && install -d -m 1777 /spool

# Answers wait here while the writer is down, so it has to outlive the container.
ENV PANOPTES_SPOOL=/spool
VOLUME /spool
USER panoptes
WORKDIR /home/panoptes
ENTRYPOINT ["panoptes"]
