"""Scripts that run as the ranks of a mesh. tests/ops/test_sharding.py starts them."""

import os

# NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
if os.environ.get("NCCL_NET") == "Socket":
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
