"""Asks a running graph about pictures, with the official openai package.

dynamo-run configs/epd.yaml
python examples/describe_image.py photo.jpg https://example.com/other.png --ask "What differs?"
"""

import argparse
import base64
import mimetypes
import sys
from pathlib import Path
from typing import Any

import openai


def url_of(image: str) -> str:
    if image.startswith(("http://", "https://")):
        return image
    kind = mimetypes.guess_type(image)[0] or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(Path(image).read_bytes()).decode()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a JPEG, PNG or WebP file, or its URL")
    parser.add_argument("--ask", default="Describe this image.")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    client = openai.OpenAI(base_url=f"{args.server}/v1", api_key="unused")
    try:
        parts: list[Any] = [{"type": "image_url", "image_url": {"url": url_of(image)}} for image in args.images]
        for chunk in client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": [*parts, {"type": "text", "text": args.ask}]}],
            max_tokens=args.max_tokens,
            temperature=0,
            stream=True,
        ):
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    except (OSError, openai.APIError) as error:
        sys.exit(str(error))
    print()


if __name__ == "__main__":
    main()
