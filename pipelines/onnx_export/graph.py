"""Every member's backbone, head and calibration, as one ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.head import unpack_head
from dermray.model.spec import Member, ModelSpec

_MOST_BYTES = 2 * 10**9  # protobuf's limit on a file is 2 GiB


class _Member(nn.Module):
    """`Head.logits` and `activate` again, as those are NumPy's and cannot be traced."""

    def __init__(self, model: Model, member: Member) -> None:
        super().__init__()
        self.backbone = model.network(member.backbone)
        self.classes, self.calibration = len(model.spec.classes), member.calibration
        if member.head_sha256:
            head = unpack_head(model.read(member.head_file))[0]
            self.head = nn.ParameterDict(
                {
                    name: torch.tensor(array)
                    for name, array in vars(head).items()
                    if array is not None
                }
            )

    def answers(self, embedding: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        """Class probabilities and tag confidences."""
        head = self.head
        logits = embedding @ head["image_weight"].T + head["bias"]
        if len(head["hidden_bias"]):
            hidden = torch.relu(metadata @ head["hidden_weight"].T + head["hidden_bias"])
            logits = logits + hidden @ head["metadata_weight"].T
        scaled = logits[:, : self.classes] / self.calibration.temperature
        scaled = scaled + torch.tensor(self.calibration.bias or 0.0)
        return scaled.softmax(dim=1), logits[:, self.classes :].sigmoid()


class _Whole(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.spec = model.spec
        self.members = [_Member(model, member) for member in model.spec.members]
        self.registered = nn.ModuleList(self.members)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        given, embeddings, answers = iter(inputs), [], []
        for member in self.members:
            embeddings.append(member.backbone(next(given))[1])
            if self.spec.predicts:
                answers.append(member.answers(embeddings[-1], next(given)))
        if len(embeddings) > 1:
            embeddings = [nn.functional.normalize(embedding) for embedding in embeddings]
        means = [torch.stack(outputs).mean(dim=0) for outputs in zip(*answers, strict=True)]
        outputs = dict(zip(["probabilities", "tag_confidences"], means, strict=False))
        outputs["embedding"] = torch.cat(embeddings, dim=1)
        return tuple(outputs[name] for name in _output_names(self.spec))


def input_names(spec: ModelSpec, index: int) -> dict[str, str]:
    """What the graph calls one member's inputs."""
    suffix = f"_{index + 1}" if len(spec.members) > 1 else ""
    kinds = ["views", "metadata"] if spec.predicts else ["views"]
    return {kind: kind + suffix for kind in kinds}


def _output_names(spec: ModelSpec) -> list[str]:
    present = {"probabilities": spec.classes, "tag_confidences": spec.tags, "embedding": True}
    return [name for name, is_present in present.items() if is_present]


def onnx_graph(model: Model) -> bytes:
    """Inputs and outputs have a row for each view, and any number of rows."""
    spec, whole = model.spec, _Whole(model).eval()
    if (size := sum(tensor.nbytes for tensor in whole.state_dict().values())) > _MOST_BYTES:
        raise UserError(
            f"The model's weights take {size / 1e9:.1f} GB, and an ONNX file holds 2 GB at most. "
            "Export a smaller model, or an ensemble with fewer members."
        )
    examples: dict[str, Tensor] = {}
    for index, member in enumerate(spec.members):
        side = member.backbone.image_size
        blanks = {
            "views": torch.zeros(2, side, side, 3, dtype=torch.uint8),
            "metadata": torch.zeros(2, member.metadata.width),
        }
        examples |= {name: blanks[kind] for kind, name in input_names(spec, index).items()}
    rows = torch.export.Dim("rows")
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                whole,
                (list(examples.values()),),
                input_names=list(examples),
                output_names=_output_names(spec),
                dynamic_shapes=([{0: rows}] * len(examples),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        names = ", ".join(dict.fromkeys(member.backbone.name for member in spec.members))
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot write {names} as ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto.SerializeToString()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of operators that no backbone uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
