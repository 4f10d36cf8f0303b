"""From sampled tokens to text: where a response ends, and what it says."""

from dataclasses import dataclass

from qarl.model.folder import ModelFolder
from qarl.sample.sampling import Sampling


@dataclass(frozen=True)
class Detokenizer:
    folder: ModelFolder

    def prompt_text(self, prompt_ids: list[int]) -> str:
        return self._decode_with_special_tokens(prompt_ids)

    def raw_text(self, token_ids: list[int], sampling: Sampling) -> str:
        """The response with its special tokens, such as <think>, but without end and pad tokens."""
        hidden = {*self.folder.end_tokens, self.folder.tokenizer.pad_token_id}
        shown = [token for token in token_ids if token not in hidden]
        return _before_stop(self._decode_with_special_tokens(shown), sampling.stop)

    def _decode_with_special_tokens(self, ids: list[int]) -> str:
        return self.folder.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _before_stop(text: str, stops: list[str]) -> str:
    places = [text.index(stop) for stop in stops if stop in text]
    return text[: min(places, default=len(text))]
