"""kvcuda against SGLang's and vLLM's own code. docs/benchmarks.md has the method."""

from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
