"""What single tokens stand for. Decoding one alone would lose a leading space, or part of a character."""

import re

from transformers.convert_slow_tokenizer import bytes_to_unicode

from qarl.model.folder import ModelFolder

# Byte-level tokenizers spell each byte as a printable character. SentencePiece has a token such as <0x0A> for each.
_BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, folder: ModelFolder) -> None:
        self._tokenizer = folder.tokenizer
        self._added_tokens = {id: token.content for id, token in folder.tokenizer.added_tokens_decoder.items()}
        self._is_byte_level = "ByteLevel" in str(folder.tokenizer.backend_tokenizer.decoder)
        self.special_tokens = folder.special_tokens
        self.end_tokens = folder.end_tokens

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def bytes_of(self, id: int) -> bytes:
        """Empty for an id that the model has and the tokenizer lacks."""
        if id in self._added_tokens:
            return self._added_tokens[id].encode()
        name = self._name(id)
        if self._is_byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()

    def loses_space(self, id: int) -> bool:
        """At the start of a text, as SentencePiece's tokens do."""
        return b" " + self.decode([id]).encode() == self.bytes_of(id)

    def may_join_the_next(self, id: int) -> bool:
        """A run of SentencePiece's byte tokens is decoded as a whole: one bad byte spoils those before it."""
        name = self._name(id)
        return not name or bool(_BYTE_TOKEN.fullmatch(name))

    def _name(self, id: int) -> str:
        return self._tokenizer.backend_tokenizer.id_to_token(id) or ""
