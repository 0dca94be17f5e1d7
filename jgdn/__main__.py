"""Print a model's continuation of a prompt, or its reply to a message."""

import argparse
import importlib
import sys

import jgdn
from jgdn.engine import options
from jgdn.engine.command import interruptible, leave, version

_COMMANDS = {
    "serve": "serve.app",
    "run-batch": "serve.batch",
    "convert": "jgdn.checkpoint.convert",
    "train": "jgdn.train.command",
}
# People who know other engines type these as commands, and do not mean them as prompts.
_NOT_PROMPTS = {*_COMMANDS, "bench", "chat", "complete", "generate", "help", "run", "server", "version"}
_USAGE = """jgdn serve MODEL                                        start the server
       jgdn run-batch --model MODEL -i in.jsonl -o out.jsonl   answer a file of requests
       jgdn convert MODEL FOLDER                               convert a checkpoint
       jgdn train MODEL DATA.jsonl FOLDER                      fine-tune on a file of chats
       jgdn --model MODEL [--chat] PROMPT                      print one reply"""
_ABOUT = "Each command has its own --help. These are the flags for printing one reply."


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0] in _COMMANDS:
        sys.argv[0] = f"jgdn {arguments[0]}"
        importlib.import_module(_COMMANDS[arguments[0]]).main(arguments[1:])
        return

    parser = argparse.ArgumentParser("jgdn", _USAGE, _ABOUT)
    parser.add_argument("prompt", nargs="?", default="def read_config(path):\n", help="put -- before one like `serve`")
    parser.add_argument("--version", action="version", version=version())
    parser.add_argument("--model", default="demo", help="demo, a folder or a hub id")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, help="by default the checkpoint's")
    parser.add_argument("--seed", type=int)
    options.add_arguments(parser)
    parser.set_defaults(max_num_seqs=1, warmup=False)  # one request needs few of the programs
    known = parser.parse_known_args(arguments)[0]
    if known.prompt in _NOT_PROMPTS and "--" not in arguments and not known.chat:
        commands = ", ".join(_COMMANDS)
        leave(f"jgdn: the commands are {commands}, and come first. For a prompt, write: jgdn -- {known.prompt}", 2)
    args = parser.parse_args(arguments)

    with interruptible("jgdn: interrupted"):
        try:
            _print_reply(args)
        except (ValueError, OSError, jgdn.EngineError) as error:
            leave(f"jgdn: {error}")
        leave()


def _print_reply(args: argparse.Namespace) -> None:
    prompt = [{"role": "user", "content": args.prompt}] if args.chat else args.prompt
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    if len(args.lora_modules or ()) > 1:
        raise ValueError("--lora-modules takes one adapter here, which the reply uses")
    adapter = args.lora_modules[0][0] if args.lora_modules else None
    with jgdn.Engine(args.model, **options.from_arguments(args)) as engine:
        drafted: list[bool] = []
        for token in engine.stream(prompt, lora_request=adapter, **sampling):
            print(token.text if drafted or args.chat else args.prompt + token.text, end="", flush=True)
            drafted.append(token.drafted)
    print(flush=True)
    print(f"[{len(drafted)} tokens, {sum(drafted)} of them accepted drafts]", file=sys.stderr)


if __name__ == "__main__":
    main()
