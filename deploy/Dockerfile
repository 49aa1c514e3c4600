# syntax=docker/dockerfile:1
#
#   docker build --file deploy/Dockerfile --target TARGET --tag dynamo:TARGET .
#
# cpu        dynamo-run, for gateways, routers and workers on CPUs. This is the default.
# cuda       The same with the CUDA module, NCCL and a UCX that reads GPU memory. The host needs a driver for CUDA 13.
# portable   Only /opt/dynamo, which has its own loader and libraries, to put in an engine's image at that same path:
#
#   FROM vllm/vllm-openai
#   COPY --from=dynamo:portable /opt/dynamo /opt/dynamo
#   ENV PATH=/opt/dynamo/bin:$PATH
#   ENTRYPOINT ["dynamo-run"]

# Debian's stable release fixes the packages' versions, and keeps only the newest of each. The linter does not follow
# `source`, nor see that later stages inherit bash.
# hadolint global ignore=DL3008,SC1091,SC2154,SC3009,SC3060
ARG BASE=debian:12-slim

FROM ${BASE} AS tools
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
ENV DEBIAN_FRONTEND=noninteractive CCACHE_DIR=/ccache
WORKDIR /src
COPY scripts/common.sh scripts/
RUN source scripts/common.sh && packages[image]="ibverbs-providers patchelf" && install_packages build image


FROM tools AS cpu-build
COPY . .
RUN --mount=type=cache,target=/ccache \
    source scripts/common.sh && \
    configure release -DDYNAMO_TESTS=OFF -DDYNAMO_CUDA=OFF \
      -DCMAKE_INSTALL_PREFIX=/opt/dynamo -DCMAKE_INSTALL_LIBDIR=lib && \
    build build install/strip && \
    rm -r /opt/dynamo/{include,lib/cmake,lib/dynamo} && \
    install -D --mode=644 LICENSE /opt/dynamo/share/doc/dynamo/LICENSE && \
    deploy/bundle.sh /opt/dynamo


FROM tools AS cuda-tools
ARG CUDA_RELEASE=13.0
RUN source scripts/common.sh && \
    packages[image]="curl libibverbs-dev librdmacm-dev make python3-pip" && install_packages image && \
    machine=$(uname -m) && \
    repository=https://developer.download.nvidia.com/compute/cuda/repos/debian12/${machine/aarch64/sbsa} && \
    curl --fail --silent --show-error --location --output /tmp/keyring.deb "$repository/cuda-keyring_1.1-1_all.deb" && \
    dpkg --install /tmp/keyring.deb && \
    packages[image]=$(printf "%s-${CUDA_RELEASE/./-} " cuda-nvcc cuda-cudart-dev cuda-nvml-dev libcublas-dev) && \
    install_packages image
ENV CUDAToolkit_ROOT=/usr/local/cuda-${CUDA_RELEASE}

# NVIDIA's wheel has NCCL's header and library for any distribution.
ARG NCCL_VERSION=2.28.9
RUN pip install --no-cache-dir --no-deps --only-binary :all: --target /opt/nccl "nvidia-nccl-cu13==$NCCL_VERSION"
ENV NCCL_ROOT=/opt/nccl/nvidia/nccl

# Debian's UCX has no CUDA support.
ARG UCX_VERSION=1.19.1
ARG UCX_SHA256=dea5d821fce05b6ffe175a74e6e148386dd85791409fc71242f3d1369100fd8a
ADD --checksum=sha256:${UCX_SHA256} \
    https://github.com/openucx/ucx/releases/download/v${UCX_VERSION}/ucx-${UCX_VERSION}.tar.gz /tmp/ucx.tar.gz
WORKDIR /tmp/ucx
RUN source /src/scripts/common.sh && \
    tar --extract --strip-components=1 --file /tmp/ucx.tar.gz && \
    contrib/configure-release --prefix=/opt/ucx --disable-static --enable-mt --enable-cma \
      --with-cuda="$CUDAToolkit_ROOT" --with-verbs --with-rdmacm --without-go --without-java && \
    make --jobs="$(job_count)" && make install-strip && \
    ls /opt/ucx/lib/ucx/libuct_{cuda,ib}.so.0
WORKDIR /src


FROM cuda-tools AS cuda-build
COPY . .
RUN --mount=type=cache,target=/ccache \
    source scripts/common.sh && \
    configure release -DDYNAMO_TESTS=OFF -DDYNAMO_CUDA=ON -Ducx_DIR=/opt/ucx/lib/cmake/ucx \
      -DCMAKE_INSTALL_PREFIX=/opt/dynamo -DCMAKE_INSTALL_LIBDIR=lib && \
    build build install/strip && \
    rm -r /opt/dynamo/{include,lib/cmake,lib/dynamo/*.a} && \
    install -D --mode=644 LICENSE /opt/dynamo/share/doc/dynamo/LICENSE && \
    install -D --mode=644 /tmp/ucx/LICENSE /opt/dynamo/share/doc/ucx/LICENSE && \
    LD_LIBRARY_PATH="/opt/ucx/lib:$CUDAToolkit_ROOT/lib64" \
      deploy/bundle.sh /opt/dynamo "$NCCL_ROOT/lib/libnccl.so.2" && \
    ls /opt/dynamo/lib/{dynamo/libdynamo_cuda.so,ucx/libuct_cuda.so.0}


FROM scratch AS portable
COPY --from=cpu-build /opt/dynamo /opt/dynamo


FROM ${BASE} AS runtime
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* && \
    groupadd --gid 65532 dynamo && useradd --no-log-init --uid 65532 --gid 65532 --create-home dynamo
# It tells libibverbs which providers to load.
COPY --from=tools /etc/libibverbs.d /etc/libibverbs.d
ENV HOME=/home/dynamo PATH=/opt/dynamo/bin:$PATH
USER 65532:65532
WORKDIR /home/dynamo
ENTRYPOINT ["dynamo-run"]


FROM runtime AS cuda
COPY --from=cuda-build /opt/dynamo /opt/dynamo
# Some clusters mount the driver here. NVIDIA_VISIBLE_DEVICES is not set, or a pod that asks for no GPU would get all.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM runtime AS cpu
COPY --from=cpu-build /opt/dynamo /opt/dynamo
