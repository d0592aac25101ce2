"""Building a model's processor for pictures alone. This holds for Transformers 5.17 to 5.27.

`AutoProcessor` loads a processor's parts for videos and sounds too, and fails without torchvision, which those for
pictures do not need. In 5.17 so does `AutoImageProcessor`, unless it is imported from its own module.
"""

import inspect
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.image_processing_base import ImageProcessingMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name


def processor_for_pictures(
    name: str, revision: str | None, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> ProcessorMixin:
    """Return the processor of the model `name`, with this `tokenizer` and with None for its other parts."""
    settings, _ = ProcessorMixin.get_processor_dict(name, revision=revision)
    image_settings, _ = ImageProcessingMixin.get_image_processor_dict(name, revision=revision)
    if stated := settings.get("processor_class") or image_settings.get("processor_class"):
        stock_class = processor_class_from_name(stated)
    else:  # The config of a converted model is a subclass of its dense one.
        stock_class = PROCESSOR_MAPPING[next(cls for cls in type(config).__mro__ if cls in PROCESSOR_MAPPING)]
    accepted = inspect.signature(stock_class.__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}
    arguments |= dict.fromkeys(stock_class.get_attributes()) | {"tokenizer": tokenizer}
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)

    processor: Any = stock_class.__new__(stock_class)
    processor.check_argument_for_proper_class = lambda *_: None  # which would refuse the parts that are None
    processor.__init__(**arguments)
    del processor.check_argument_for_proper_class
    return processor
