"""Print a model's continuation of a prompt, or its reply to a message."""

import argparse
import sys

import jgdn
from jgdn.engine import options


def main() -> None:
    parser = argparse.ArgumentParser("jgdn", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="def read_config(path):\n")
    parser.add_argument("--model", default="demo", help="demo, a folder or a hub id")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, help="by default the checkpoint's")
    parser.add_argument("--seed", type=int)
    options.add_arguments(parser)
    parser.set_defaults(max_num_seqs=1, warmup=False)  # one request needs few of the programs
    args = parser.parse_args()

    prompt = [{"role": "user", "content": args.prompt}] if args.chat else args.prompt
    try:
        engine = jgdn.Engine(args.model, **options.from_arguments(args))
    except (ValueError, OSError, jgdn.EngineError) as error:
        sys.exit(f"jgdn: {error}")
    try:
        drafted: list[bool] = []
        for token in engine.stream(prompt, max_tokens=args.max_tokens, temperature=args.temperature, seed=args.seed):
            print(token.text if drafted or args.chat else args.prompt + token.text, end="", flush=True)
            drafted.append(token.drafted)
        print(flush=True)
        print(f"[{len(drafted)} tokens, {sum(drafted)} of them accepted drafts]", file=sys.stderr)
    except (jgdn.RequestError, jgdn.EngineError) as error:
        sys.exit(f"jgdn: {error}")
    finally:
        engine.close()


if __name__ == "__main__":
    main()
