"""The losses of the step in progress."""

from ...core.records import Loss, ModelLoss, Reading, StepLosses

MAX_LOSSES = 4096  # from one place; a step with more has no loss


class OpenLosses:
    """Gathers the losses that lead to the update which ends the step."""

    def __init__(self) -> None:
        self.trainer_speaks = False  # in this step, so what backward is given is not needed
        self.trainer_spoke = False  # in the step before, so the model's own is not needed
        self.is_fresh = False  # the trainer's latest loss has had no forward or backward after it
        self.left_gradients = False  # the latest backward, in the lead optimizer's weights
        self.gathered: StepLosses | None = None
        self.latest: Reading | None = None  # of one micro-batch, even if no backward has reached it
        self.has_gaps = False  # the reading of losses began part of the way through the step
        self._of_other_optimizer: StepLosses | None = None
        self._are_too_many = False

    def _open(self) -> StepLosses:
        losses = self.gathered
        if losses is not None and max(map(len, (losses.of_trainer, losses.of_backward, losses.of_model))) > MAX_LOSSES:
            self._are_too_many = True
            losses = None
        self.gathered = losses = losses or StepLosses()
        return losses

    def add_of_model(self, loss: ModelLoss) -> None:
        self._open().of_model += (loss,)

    def add_of_backward(self, loss: Loss) -> None:
        self._open().of_backward += (loss,)
        self.latest = loss.reading

    def add_of_trainer(self, loss: Loss) -> None:
        """One that follows another with no forward or backward between them is the same loss, and replaces it."""
        losses = self._open()
        earlier = losses.of_trainer[:-1] if self.is_fresh else losses.of_trainer
        losses.of_trainer = (*earlier, loss)
        self.is_fresh = True
        self.latest = loss.reading

    def drop_earlier_backwards(self) -> None:
        """Their gradients have been cleared, as after an attack on the input or in a search along a line."""
        if self.gathered is not None:
            self.gathered.of_backward = self.gathered.of_model = ()

    def set_aside(self) -> None:
        """Another optimizer has updated, so the losses so far were its own. They stand if the lead gets none."""
        self._of_other_optimizer = self.gathered or self._of_other_optimizer
        self.gathered = None

    def discard(self) -> None:
        self.gathered = self._of_other_optimizer = None
        self._are_too_many = self.has_gaps = False

    def close(self) -> StepLosses | None:
        losses = None if self._are_too_many or self.has_gaps else self.gathered or self._of_other_optimizer
        self.gathered = self._of_other_optimizer = None
        self.trainer_spoke = self.trainer_speaks
        self.trainer_speaks = self.left_gradients = self._are_too_many = self.has_gaps = False
        return losses
