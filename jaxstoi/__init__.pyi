from . import degradations as degradations
from .corpus.hosts import Hosts as Hosts
from .corpus.scoring import score as score
from .evaluation.analysis import evaluate as evaluate
from .evaluation.calibration import Calibration as Calibration
from .evaluation.inspection import inspect as inspect
from .measures.avintell.avintell import avintell as avintell
from .measures.avintell.network import AVIntell as AVIntell
from .measures.si_sdr import si_sdr as si_sdr
from .measures.si_sdr import si_sdr_loss as si_sdr_loss
from .measures.srmr.srmr import srmr as srmr
from .measures.stoi_family.ni_stoi import ni_stoi as ni_stoi
from .measures.stoi_family.ni_stoi import ni_stoi_loss as ni_stoi_loss
from .measures.stoi_family.predict_stoi import Prediction as Prediction
from .measures.stoi_family.predict_stoi import predict_stoi as predict_stoi
from .measures.stoi_family.predictor_model import StoiPredictor as StoiPredictor
from .measures.stoi_family.scorer import ScoreMap as ScoreMap
from .measures.stoi_family.speech_model import SpeechModel as SpeechModel
from .measures.stoi_family.stoi import estoi as estoi
from .measures.stoi_family.stoi import estoi_loss as estoi_loss
from .measures.stoi_family.stoi import stoi as stoi
from .measures.stoi_family.stoi import stoi_loss as stoi_loss
from .numerics.comparison import compare_numerics as compare_numerics
from .training.avintell import train as train

__version__: str
