import os

os.environ.setdefault("UCX_NET_DEVICES", "lo")
os.environ["FERRY_LISTEN"] = "127.0.0.1:0"
