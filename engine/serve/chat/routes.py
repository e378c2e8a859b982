"""The routes of both chat protocols."""

from starlette.requests import Request
from starlette.routing import Route

from engine.serve.chat.ag_ui_api import AgUiApi
from engine.serve.chat.openai_api import OpenAiApi
from engine.serve.chat.service import ChatService
from engine.serve.chat.users import UserResolver


async def _resolve_token_holder(_: Request) -> None:
    """`AccessMiddleware` has already checked the token."""


def create_chat_routes(service: ChatService, resolve_user: UserResolver = _resolve_token_holder) -> list[Route]:
    """Return the OpenAI-compatible and AG-UI routes."""
    return [*OpenAiApi(service, resolve_user).get_routes(), *AgUiApi(service, resolve_user).get_routes()]
