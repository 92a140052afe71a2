from tests.live import same_answer
from tests.waiting import eventually

__all__ = ["eventually", "same_answer"]
