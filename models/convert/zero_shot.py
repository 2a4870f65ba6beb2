"""Makes an ordinary classifier of CLIP or SigLIP: the labels' text embeddings become the weights of a linear layer."""

from typing import Any

import torch
import transformers

from convserve.engine.errors import require
from convserve.models.convert.original import as_model_error
from convserve.models.convert.tags import Tags
from convserve.models.sources.model_files import ModelFiles

_VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_SIGLIP_TOKENS = {"padding": "max_length", "max_length": 64, "truncation": True}
"""SigLIP was trained on texts padded to 64 tokens, and its embedding is that of the last."""
_BATCH = 256
"""How many sentences go through the text tower at once."""


class TagClassifier(torch.nn.Module):  # type: ignore[misc]
    """The image tower, and then each label's logit: a scaled cosine with its text embedding, plus any bias."""

    def __init__(self, image_tower: torch.nn.Module, head: torch.nn.Linear) -> None:
        super().__init__()
        self.image_tower, self.head = image_tower, head

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        (embedding,) = self.image_tower(pixels)
        return self.head(torch.nn.functional.normalize(embedding, dim=1))


def tokenize(tags: Tags, model_files: ModelFiles) -> list[dict[str, torch.Tensor]]:
    """The tags' sentences as batches of the text tower's inputs, made as the zero-shot pipeline makes them."""
    # Without a vocabulary, transformers would make a tokenizer to which every word is unknown.
    vocabularies = [path for name in _VOCABULARIES if (path := model_files.find(name))]
    require(
        bool(vocabularies),
        "it has no tokenizer for the labels: save it beside the model with save_pretrained",
    )
    for name in _TOKENIZER_SETTINGS:
        model_files.find(name)
    options = _SIGLIP_TOKENS if tags.scores == "sigmoid" else {"padding": True}
    with as_model_error("transformers cannot tokenize the labels"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            vocabularies[0].parent, trust_remote_code=False, local_files_only=True
        )
        sentences = tags.sentences
        return [
            dict(tokenizer(sentences[start : start + _BATCH], return_tensors="pt", **options))
            for start in range(0, len(sentences), _BATCH)
        ]


def tag_classifier(
    model: Any, image_tower: Any, texts: list[dict[str, torch.Tensor]], example: torch.Tensor
) -> TagClassifier:
    """Runs the text tower. Raises ModelError unless the classifier gives the whole model's logits for `example`."""
    name = type(model).__name__
    with torch.no_grad(), as_model_error(f"{name} cannot score the labels"):
        runs = [model(pixel_values=example, **tokens, **image_tower.arguments) for tokens in texts]
        embeddings = torch.nn.functional.normalize(torch.cat([run.text_embeds for run in runs]), dim=1)
        head = torch.nn.Linear(embeddings.shape[1], len(embeddings))
        head.weight.copy_(embeddings * model.logit_scale.exp())
        head.bias.fill_(float(getattr(model, "logit_bias", 0)))
        classifier: TagClassifier = TagClassifier(image_tower, head).eval()
        expected = torch.cat([run.logits_per_image for run in runs], dim=1)
        require(
            torch.allclose(classifier(example), expected, atol=1e-3),
            f"{name} does not score a label by the cosine of two embeddings, as CLIP and SigLIP do",
        )
    return classifier
