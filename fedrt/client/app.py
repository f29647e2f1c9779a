"""The Flower ClientApp: the same in a simulation and in a deployment."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedrt.client.runtime.site import Site
from fedrt.shared.errors import ErrorCode, SiteError
from fedrt.shared.schema.serialization import (
    MalformedMessageError,
    parse_request,
    serialize_message,
)


def create_client_app(site: Site) -> ClientApp:
    app = ClientApp()

    @app.train()
    def handle_message(message: Message, context: Context) -> Message:
        try:
            request, weights = parse_request(message)
        except MalformedMessageError as error:
            error_reply = site.egress.reject_request(
                None, SiteError(ErrorCode.BAD_REQUEST, str(error))
            )
            return Message(serialize_message(error_reply), reply_to=message)
        return Message(serialize_message(*site.handle_request(request, weights)), reply_to=message)

    return app
