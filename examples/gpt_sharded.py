"""Train the GPT of gpt.py, unchanged, on several processes.

python gpt_sharded.py fit --config gpt_sharded.yaml
"""

from gpt import GPT
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(GPT)
