"""Gives each command line in a JSON list on stdin to an engine's own parser. Run it with that engine's Python."""

import argparse
import json
import sys


def parse_vllm(words):
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    validate_parsed_serve_args(make_arg_parser(FlexibleArgumentParser(allow_abbrev=False)).parse_args(words))


def parse_sglang(words):
    from sglang.srt.disaggregation.kv_events import KVEventsConfig
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    KVEventsConfig.model_validate_json(parser.parse_args(words).kv_events_config or "{}", extra="forbid")


if __name__ == "__main__":
    for line in json.load(sys.stdin):
        serve = line.index("serve")
        {"vllm": parse_vllm, "sglang": parse_sglang}[line[serve - 1]](line[serve + 1 :])
