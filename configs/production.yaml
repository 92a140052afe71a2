# An 8B model on one 80 GB GPU, in a host with 256 GiB of memory and a 2 TB NVMe drive.
# This model's KV takes 144 KiB per token. If that memory is split over two NUMA nodes, set
# SGLANG_AUTO_NUMA_BIND=0, or SGLang confines the server to one of them.
model: Qwen/Qwen3-8B
host: 127.0.0.1                      # for 0.0.0.0, set the two keys below
port: 30000

sglang:
  # api-key: ${RADIXKV_API_KEY}
  # admin-api-key: ${RADIXKV_ADMIN_KEY}
  mem-fraction-static: 0.85          # the GPU tier is what the weights leave of this share
  reasoning-parser: qwen3
  tool-call-parser: qwen

kv-cache:
  mode: prod                         # `stock` is the rollback
  tiers: [gpu, host-memory, nvme]
  host-memory: {size: 1.2M tokens}   # 165 GiB, which adds to the GPU pool
  nvme:
    path: ${RADIXKV_NVME:-~/.cache/radixkv/production}   # a folder on the NVMe drive
    size: 10M tokens                 # 1.5 TB
    drive-writes-per-day: 1          # match the drive's endurance rating
  log: ~/.local/state/radixkv/decisions.jsonl
  shutdown-timeout-s: 30
