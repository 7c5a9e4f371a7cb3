"""What a node needs in order to run vLLM on the CPU with a small model, and with no connection but to loopback."""

from support.samples import FIXTURES

GENERATE = FIXTURES / "runtimes/vllm_generate.py"
VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def download_model():
    """Return the folder of DistilGPT2, which Hugging Face publishes under the Apache 2.0 licence."""
    from huggingface_hub import snapshot_download

    files = [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer*.json",
        "vocab.json",
        "merges.txt",
    ]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


def tokens_in(printed):
    (line,) = (line for line in printed.splitlines() if line.startswith("tokens "))
    return line
