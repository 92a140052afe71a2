"""Questions to unit vectors."""

import numpy as np

from radixkv.semantic import EmbedderError

LONGEST_QUESTION_CHARS = 2000


class Embedder:
    """Embeds questions on the CPU, since SGLang has the GPU's memory. It is not thread-safe."""

    def __init__(self, model: str) -> None:
        from sentence_transformers import SentenceTransformer

        try:
            self._model = SentenceTransformer(model, device="cpu").eval().requires_grad_(False)
            self._prompt = self._model.prompts.get(self._model.default_prompt_name) or ""
            if (vector := self.embed("a")) is None:
                raise ValueError("it cannot read English")
        except Exception as error:  # the hub, the files and the model's code each raise their own kinds
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise EmbedderError(f"cannot load the embedding model {model!r}: {cause}") from error
        self.dimensions = len(vector)

    def embed(self, question: str) -> np.ndarray | None:
        """The text's vector; None if the model cannot read it all, as questions may differ in the rest."""
        if len(question) > LONGEST_QUESTION_CHARS:
            return None
        model = self._model
        ids = model.tokenizer(self._prompt + question, truncation=False, verbose=False)["input_ids"]
        if len(ids) > model.max_seq_length or model.tokenizer.unk_token_id in ids:
            return None
        # `encode` walks every module at each call, which adds half to the time, and holds the GIL.
        vector = model(model.preprocess([question], prompt=self._prompt))["sentence_embedding"][0].float()
        return (vector / vector.norm()).numpy()
