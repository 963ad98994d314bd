# The suite with PyTorch, writing into /results. docs/machines.md has the commands.
# CUDA comes inside torch's wheels, so the only difference is which wheels those are.
FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore HOME=/tmp USER=dlbench
WORKDIR /results
ENTRYPOINT ["dlbench"]
CMD ["run", "layers", "devices", "--dl-framework", "torch", "--benchmark-json", "run.json"]

FROM base AS cuda
# torch hands some operators to Triton, which compiles a launcher in C for each.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN --mount=type=bind,target=/source pip install "/source[torch,digits]"

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" torch
RUN --mount=type=bind,target=/source pip install "/source[torch,digits]"
