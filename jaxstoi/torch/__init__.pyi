from .loss import Loss as Loss
from .metric import Metric as Metric
