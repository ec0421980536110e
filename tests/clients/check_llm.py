"""The `llm` command calls a tool through the starter. Arguments: the server's URL and its key."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

URL, KEY = sys.argv[1:]
TOOL = '''
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return {"Oslo": "17 degrees Celsius"}[city]
'''

with tempfile.TemporaryDirectory() as folder:
    model = {
        "model_id": "starter",
        "model_name": "deltafin-starter",
        "api_base": f"{URL}/v1",
        "api_key_name": "deltafin",
        "supports_tools": True,
    }
    Path(folder, "extra-openai-models.yaml").write_text(json.dumps([model]))
    Path(folder, "keys.json").write_text(json.dumps({"deltafin": KEY}))
    command = [sys.executable, "-m", "llm", "--model", "starter", "--functions", TOOL, "--tools-debug"]
    run = subprocess.run(
        [*command, "What is the temperature in Oslo right now?"],
        env=os.environ | {"LLM_USER_PATH": folder},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )

assert run.returncode == 0 and "get_temperature({'city': 'Oslo'})" in run.stderr, run
# The model can know this number only from the tool.
assert "17" in run.stdout, run
