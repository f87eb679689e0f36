"""Checks JSON schemas through a real server: `python -m checks.schemas FILE`.

FILE has one `{"name": ..., "schema": ...}` a line. Each schema must either get a 400 or give a reply
that, if it finishes, validates. At least 90% must be accepted.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jsonschema
import openai

from tests.support.server import running_server

ACCEPTED_SHARE = 0.9
CLIENTS = 16


def outcome(client, max_tokens, sample):
    schema = sample["schema"]
    try:
        choice = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Write a short example record in JSON."}],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "it", "schema": schema, "strict": True},
            },
            max_tokens=max_tokens,
            seed=0,
        ).choices[0]
    except openai.BadRequestError as refusal:
        return "refused", refusal.body["message"]
    except openai.APIError as error:
        return "failed", str(error)
    if choice.finish_reason == "length":
        return "cut", ""
    draft = jsonschema.validators.validator_for(schema)
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    try:
        validator.validate(json.loads(choice.message.content))
    except (ValueError, jsonschema.ValidationError) as error:
        return "failed", f"{str(error).splitlines()[0]} in {choice.message.content}"
    return "valid", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=256, help="a longer reply counts as cut")
    arguments = parser.parse_args()
    lines = arguments.file.read_text(encoding="utf-8-sig").split("\n")
    samples = [json.loads(line) for line in lines if line.strip()]
    counts = Counter()
    with (
        running_server("--model", arguments.model, "--no-calibrate") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        outcomes = clients.map(partial(outcome, client, arguments.max_tokens), samples)
        for sample, (kind, detail) in zip(samples, outcomes, strict=True):
            counts[kind] += 1
            if detail:
                print(f"{kind}: {sample['name']}: {detail}", flush=True)
    accepted = len(samples) - counts["refused"]
    print(
        f"{accepted} of {len(samples)} accepted: {counts['valid']} valid, "
        f"{counts['cut']} cut at {arguments.max_tokens} tokens, {counts['failed']} failed"
    )
    return bool(counts["failed"]) or not counts["valid"] or accepted < ACCEPTED_SHARE * len(samples)


if __name__ == "__main__":
    sys.exit(main())
