# docker build --target cpu|cuda|rocm .        docs/deployment.md says more.
# Each pair of bases must be one release of Debian or Ubuntu.
ARG CPU_BUILD_BASE=docker.io/library/debian:12-slim
ARG CPU_BASE=docker.io/library/debian:12-slim
ARG CUDA_BUILD_BASE=docker.io/nvidia/cuda:13.0.0-devel-ubuntu24.04
ARG CUDA_BASE=docker.io/nvidia/cuda:13.0.0-runtime-ubuntu24.04
ARG ROCM_BUILD_BASE=docker.io/rocm/dev-ubuntu-24.04:6.4.3
ARG ROCM_BASE=docker.io/rocm/dev-ubuntu-24.04:6.4.3

FROM ${CUDA_BUILD_BASE} AS cuda-build
COPY scripts/setup.sh /src/scripts/
RUN /src/scripts/setup.sh build
COPY . /src
ARG JOBS
ARG CMAKE_ARGS
RUN /src/deploy/image/build.sh -DKERNELSERVE_CUDA=ON -DKERNELSERVE_HIP=OFF ${CMAKE_ARGS}

FROM ${CUDA_BASE} AS cuda
# "utility" brings NVML. The driver keeps the PTX that it has compiled in the cache.
ENV KERNELSERVE_DEVICE=cuda:0 NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_CACHE_PATH=/tmp/cuda
COPY --from=cuda-build /stage/ /opt/kernelserve/
RUN /opt/kernelserve/libexec/prepare.sh
ENV KERNELSERVE_LISTEN=0.0.0.0:50051 KERNELSERVE_METRICS_LISTEN=0.0.0.0:9400 KERNELSERVE_LOG_FORMAT=json
USER 10001:10001
EXPOSE 50051 9400
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["/opt/kernelserve/libexec/ready.sh"]
ENTRYPOINT ["kernelserve"]
CMD ["serve"]

FROM ${ROCM_BUILD_BASE} AS rocm-build
COPY scripts/setup.sh /src/scripts/
RUN /src/scripts/setup.sh build
COPY . /src
ARG JOBS
ARG CMAKE_ARGS
RUN /src/deploy/image/build.sh -DKERNELSERVE_CUDA=OFF -DKERNELSERVE_HIP=ON ${CMAKE_ARGS}

FROM ${ROCM_BASE} AS rocm
ENV KERNELSERVE_DEVICE=hip:0
COPY --from=rocm-build /stage/ /opt/kernelserve/
RUN /opt/kernelserve/libexec/prepare.sh
ENV KERNELSERVE_LISTEN=0.0.0.0:50051 KERNELSERVE_METRICS_LISTEN=0.0.0.0:9400 KERNELSERVE_LOG_FORMAT=json
USER 10001:10001
EXPOSE 50051 9400
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["/opt/kernelserve/libexec/ready.sh"]
ENTRYPOINT ["kernelserve"]
CMD ["serve"]

FROM ${CPU_BUILD_BASE} AS cpu-build
COPY scripts/setup.sh /src/scripts/
RUN /src/scripts/setup.sh build
COPY . /src
ARG JOBS
ARG CMAKE_ARGS
RUN /src/deploy/image/build.sh -DKERNELSERVE_CUDA=OFF -DKERNELSERVE_HIP=OFF ${CMAKE_ARGS}

# Last, so that it is the default target.
FROM ${CPU_BASE} AS cpu
ENV KERNELSERVE_DEVICE=cpu
COPY --from=cpu-build /stage/ /opt/kernelserve/
RUN /opt/kernelserve/libexec/prepare.sh
ENV KERNELSERVE_LISTEN=0.0.0.0:50051 KERNELSERVE_METRICS_LISTEN=0.0.0.0:9400 KERNELSERVE_LOG_FORMAT=json
USER 10001:10001
EXPOSE 50051 9400
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["/opt/kernelserve/libexec/ready.sh"]
ENTRYPOINT ["kernelserve"]
CMD ["serve"]
