"""`InferenceService` and `RouterService`."""

from pdserve import rpc
from pdserve.router.router import REQUEST_ID_HEADER, Reply, Router, request_id
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import router_pb2


class GrpcFront:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:
        headers = rpc.metadata(context)
        request.request_id = request.request_id or request_id(headers)
        operation = "chat" if request.HasField("chat") else "text_completion"
        async with rpc.boundary(context):
            with self._router.admit(headers, operation, request.request_id) as span:
                async with self._router.generate([request], headers, True, span) as reply:
                    await _stream(reply, context)

    async def ListWorkers(
        self, request: router_pb2.ListWorkersRequest, context: rpc.Context
    ) -> router_pb2.ListWorkersResponse:
        response, pool = router_pb2.ListWorkersResponse(), self._router.pool
        async with rpc.boundary(context):
            self._router.authorize(rpc.metadata(context))
            for member in sorted(pool.members, key=lambda member: (member.role != "prefill", member.address)):
                worker = member.worker
                response.members.add(
                    address=member.address,
                    role=f"ROLE_{member.role.upper()}",
                    info=worker.info if worker else None,
                    status=worker.status if worker else None,
                    left_out=pool.left_out(member),
                )
        return response


async def _stream(reply: Reply, context: rpc.Context) -> None:
    (answer,) = reply.answers
    batch = await reply.take()
    echoed = request_id({REQUEST_ID_HEADER: answer.request.request_id})
    await context.send_initial_metadata(((REQUEST_ID_HEADER, echoed),))
    await context.write(pb.GenerateResponse(prompt=answer.prompt))
    while batch:
        for _, delta in batch:
            await context.write(pb.GenerateResponse(delta=delta))
        batch = await reply.take()
    await context.write(pb.GenerateResponse(summary=pb.Summary(usage=answer.usage, legs=answer.legs)))
