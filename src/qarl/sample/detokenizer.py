"""From sampled tokens to text: where a response ends, and what it says."""

from qarl.model.folder import ModelFolder
from qarl.sample.sampling import Sampling


class Detokenizer:
    def __init__(self, folder: ModelFolder | None) -> None:
        """A model without a folder has no tokenizer: its texts are empty, and no token ends a response."""
        self._tokenizer = folder.tokenizer if folder else None
        self._end_tokens = folder.end_tokens if folder else frozenset()
        self._special_tokens = folder.special_tokens if folder else {}
        self._pad_token = folder.tokenizer.pad_token_id if folder else None
        self._last_prompt: tuple[list[int], str] = [], ""

    def stop_tokens(self, sampling: Sampling) -> set[int]:
        """The model's end tokens, and the special tokens that are given as stop strings."""
        tokens = set() if sampling.ignore_eos else set(self._end_tokens)
        for stop in sampling.stop:
            if stop in self._special_tokens:
                tokens.add(self._special_tokens[stop])
        return tokens

    def has_ended(self, token_ids: list[int], sampling: Sampling) -> bool:
        """Whether the last token is a stop token, or completes a stop string."""
        if token_ids[-1] in self.stop_tokens(sampling):
            return True
        for stop in sampling.stop:
            # A token holds at least one byte. One more is decoded, since tokenizers drop a space at the start.
            tail = token_ids[-len(stop.encode()) - 1 :]
            if stop in self._decode(tail, skip_special_tokens=True):
                return True
        return False

    def text(self, token_ids: list[int], sampling: Sampling) -> str:
        """The response without its end token and special tokens, up to the first stop string."""
        if token_ids[-1] in self._end_tokens and not sampling.ignore_eos:
            token_ids = token_ids[:-1]
        return _before_stop(self._decode(token_ids, skip_special_tokens=True), sampling.stop)

    def raw_text(self, token_ids: list[int], sampling: Sampling) -> str:
        """Like `text`, but with special tokens such as <think>. End and pad tokens are still left out."""
        shown = [token for token in token_ids if token not in self._end_tokens and token != self._pad_token]
        return _before_stop(self._decode(shown, skip_special_tokens=False), sampling.stop)

    def prompt_text(self, prompt_ids: list[int]) -> str:
        """The prompt with its special tokens. The last one is remembered, so a group's is decoded once."""
        last_ids, text = self._last_prompt
        if prompt_ids != last_ids:
            text = self._decode(prompt_ids, skip_special_tokens=False)
            self._last_prompt = list(prompt_ids), text
        return text

    def _decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """Ids that the tokenizer does not have give no text."""
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


def _before_stop(text: str, stops: list[str]) -> str:
    places = [text.index(stop) for stop in stops if stop in text]
    return text[: min(places, default=len(text))]
