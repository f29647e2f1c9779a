# From the repository's root:
#   docker build -f deploy/Dockerfile --target coordinator -t fedrt-coordinator .
#   docker build -f deploy/Dockerfile --target client -t fedrt-client .
# BASE needs glibc, useradd, CA certificates, and Python 3.14.8 or a later 3.14 as `python3`.
# It needs no CUDA: PyTorch bundles the libraries, and the NVIDIA Container Toolkit the driver.
ARG BASE=docker.io/library/python:3.14-slim

FROM $BASE AS runtime
RUN useradd --uid 10001 --create-home --home-dir /state fedrt && python3 -m venv /opt/fedrt
# PyTorch looks up a user name, so USER covers a uid that has no passwd entry.
ENV PATH=/opt/fedrt/bin:$PATH HOME=/state USER=fedrt PIP_NO_CACHE_DIR=1
WORKDIR /state
ENTRYPOINT ["fedrt"]

FROM runtime AS wheel
COPY pyproject.toml README.md /source/
COPY fedrt /source/fedrt
RUN pip wheel --no-deps --wheel-dir /wheel /source

# Dependencies are installed from a stub package, so a change to the source reuses their layers.
FROM runtime AS coordinator-dependencies
COPY pyproject.toml constraints.txt /stub/
RUN mkdir /stub/fedrt \
    && touch /stub/README.md \
    && echo '__version__ = "0"' > /stub/fedrt/__init__.py \
    && pip install --constraint /stub/constraints.txt --only-deps /stub

FROM coordinator-dependencies AS client-dependencies
RUN pip install --constraint /stub/constraints.txt --only-deps "/stub[client]"

FROM coordinator-dependencies AS coordinator
COPY --from=wheel /wheel /wheel
RUN pip install --no-index /wheel/*.whl
USER 10001
EXPOSE 8443
HEALTHCHECK --start-period=30s CMD ["fedrt", "server", "status"]
CMD ["server", "start"]

FROM client-dependencies AS client
COPY --from=wheel /wheel /wheel
RUN pip install --no-index /wheel/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
HEALTHCHECK --start-period=30s CMD ["fedrt", "client", "status"]
CMD ["client", "start"]
