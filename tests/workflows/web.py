"""A WSGI and an ASGI application that run a workflow in each request, and have run one before their server forks."""

from starlette.responses import PlainTextResponse

from tests.support.app import bus

pack_all = bus.flows["pack_all"]
bus.run(pack_all, [0, 0])


def wsgi(environ, start_response):
    total = bus.run(pack_all, [int(environ["PATH_INFO"][1:])] * 2)
    start_response("200 OK", [])
    return [str(total).encode()]


async def asgi(scope, receive, send):
    total = await bus.arun(pack_all, [int(scope["path"][1:])] * 2)
    await PlainTextResponse(str(total))(scope, receive, send)
