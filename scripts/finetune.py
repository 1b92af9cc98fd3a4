"""`structsurgeon finetune`, for `accelerate launch scripts/finetune.py CHECKPOINT --data DATA --out DIR`."""

import sys

from structsurgeon.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
