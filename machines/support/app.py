from pathlib import Path

from shop import Customer, find_customer
from starlette.applications import Starlette
from starlette.requests import Request

from engine.serve import ChatApp, User


def authenticate(request: Request) -> User[Customer] | None:
    customer = find_customer(request.headers.get("authorization", "").removeprefix("Bearer "))
    return User(customer.id, deps=customer, can_approve=True) if customer else None


chat = ChatApp(Path(__file__).parent / "support.yaml", authenticate=authenticate, load_deps=Customer)
app = Starlette(lifespan=chat.lifespan)
app.mount("/chat", chat)
