"""However lively a conversation is, it mails each person at most once in 15 minutes."""

from datetime import timedelta

from app import bus
from app.events import MessageSent
from app.models import Message
from celerybus import Context, Event


@bus.subscriber(MessageSent)
def mail_new_message(event: Event[MessageSent], ctx: Context) -> None:
    message = ctx.session.get(Message, event.data.id)
    if message is None:
        ctx.log.info("Message %r is gone.", event.data.id)
        return
    ctx.notify(
        to=message.recipient_email,
        channel="email",
        template="new-message",
        data={"sender_name": message.sender_name, "text": message.text},
        resource_id=message.conversation_id,
        once_per=timedelta(minutes=15),
    )
