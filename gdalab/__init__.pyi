from .base import Method as Method
from .base import Output as Output
from .data.catalog import load_dataset as load_dataset
from .data.corruptions import CORRUPTIONS as CORRUPTIONS
from .data.corruptions import corrupt as corrupt
from .data.images import load_image as load_image
from .data.images import to_pil as to_pil
from .data.samples import load_sample as load_sample
from .errors import GdalabError as GdalabError
from .evaluation.recorded import recorded as recorded
from .evaluation.runner import evaluate as evaluate
from .evaluation.statistics import summarize as summarize
from .evaluation.store import load_predictions as load_predictions
from .gda import GDA as GDA
from .models.checkpoints import load_weights as load_weights
from .models.classifier import entropy as entropy
from .models.prior_zoo import load_prior as load_prior
from .models.zoo import load_classifier as load_classifier
from .panda import Panda as Panda
from .registry import METHODS as METHODS
from .registry import method as method
from .registry import register_method as register_method
from .training.run import train_prior as train_prior
from .viz.app import explore as explore
from .viz.gradcam import grad_cam as grad_cam

__version__: str
