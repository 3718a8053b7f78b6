"""Make a real server answer as one that knows neither labels nor probabilities."""

from monai_triton.rpc.exchange import ModelCall


def act_as_outdated_server(monkeypatch):
    """Such a server ignores the request's parameters, and its reports have no `versions`."""
    infer = ModelCall.infer

    def outdated(call, inputs, outputs, _parameters, wire_bytes=0):
        volumes, report = infer(call, inputs, outputs, {}, wire_bytes)
        del report["versions"]
        return volumes, report

    monkeypatch.setattr(ModelCall, "infer", outdated)
