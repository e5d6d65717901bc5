"""The upstream of the speed benchmarks: canned replies, and no web framework.

Whatever it spends beyond that would be counted as the gateway's latency, since it runs more slowly
between a gateway's turns than when it is called directly.
"""

import asyncio
import json
import random
import sys

import msgspec
import uvloop
from httptools import HttpRequestParser

from benchmarks.speed_traffic import ANSWER_TOKENS, SLOW, answer_tokens

CHUNK_GAP_S = 0.002  # apart enough that a gateway that keeps up reads each chunk alone
SLOW_CHUNK_GAP_S = 0.5
SLOW_REPLY_S = 0.2
ENVELOPE = {"id": "chatcmpl-bench", "created": 1, "model": "bench"}


def scores(tokens, alternatives):
    def entry(token):
        return {"token": token, "logprob": -0.0123456789012345, "bytes": list(token.encode())}

    return {"content": [entry(t) | {"top_logprobs": [entry(t)] * alternatives} for t in tokens]}


def usage(tokens):
    return {"prompt_tokens": 250, "completion_tokens": tokens, "total_tokens": 250 + tokens}


def completion(count, alternatives):
    tokens = answer_tokens(random.Random(0), count)
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(tokens)},
        "logprobs": scores(tokens, alternatives) if alternatives else None,
        "finish_reason": "stop",
    }
    body = ENVELOPE | {"object": "chat.completion", "choices": [choice], "usage": usage(count)}
    return json.dumps(body, separators=(",", ":")).encode()


def chunks(count, alternatives):
    def event(**fields):
        chunk = ENVELOPE | {"object": "chat.completion.chunk"} | fields
        return b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode()

    def piece(token):
        logprobs = scores([token], alternatives) if alternatives else None
        choice = {"index": 0, "delta": {"content": token}, "logprobs": logprobs}
        return event(choices=[choice | {"finish_reason": None}])

    end = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
    end += event(choices=[], usage=usage(count)) + b"data: [DONE]\n\n"
    return [*map(piece, answer_tokens(random.Random(0), count)), end]


class Asked(msgspec.Struct):
    stream: bool = False
    top_logprobs: int = 0
    user: str = ""


def head(content_type, framing):
    return f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n".encode()


def whole(body):
    return head("application/json", f"Content-Length: {len(body)}") + body


def chunked(pieces):
    first, *middle, last = (b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    start = head("text/event-stream", "Transfer-Encoding: chunked")
    return [start + first, *middle, last + b"0\r\n\r\n"]


# By the number of alternatives asked for each token.
WHOLE = {n: whole(completion(176 if n == 5 else ANSWER_TOKENS, n)) for n in (0, 1, 5)}
STREAMS = {n: chunked(chunks(100, n)) for n in (0, 1)}


class Upstream(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, HttpRequestParser(self), []

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, piece):
        self.body.append(piece)

    def on_message_complete(self):
        asked, self.body = msgspec.json.decode(b"".join(self.body), type=Asked), []
        if asked.stream:
            self.stream(STREAMS[asked.top_logprobs], 0, asked.user == SLOW)
        elif asked.user == SLOW:
            self.later(SLOW_REPLY_S, self.transport.write, WHOLE[asked.top_logprobs])
        else:
            self.transport.write(WHOLE[asked.top_logprobs])

    def stream(self, pieces, index, slow):
        self.transport.write(pieces[index])
        if index + 1 < len(pieces):
            gap_s = SLOW_CHUNK_GAP_S if slow and index % 5 == 0 else CHUNK_GAP_S
            self.later(gap_s, self.stream, pieces, index + 1, slow)

    def later(self, delay_s, step, *arguments):
        asyncio.get_running_loop().call_later(
            delay_s, lambda: self.transport.is_closing() or step(*arguments)
        )


async def serve(port):
    loop = asyncio.get_running_loop()
    await (await loop.create_server(Upstream, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
