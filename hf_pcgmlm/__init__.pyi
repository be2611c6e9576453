from .data.collator import PCGMLMCollator as PCGMLMCollator
from .data.collator import mlm_batch as mlm_batch
from .data.span_collator import PCGSpanCorruptionCollator as PCGSpanCorruptionCollator
from .data.vocabulary import special_ids as special_ids
from .jobs.evaluation import evaluate_mlm as evaluate_mlm
from .jobs.export import export as export
from .jobs.finetune import finetune as finetune
from .jobs.inference import fill_mask as fill_mask
from .jobs.inference import pseudo_log_likelihood as pseudo_log_likelihood
from .jobs.pretrain import pretrain as pretrain
from .jobs.preview import preview_masks as preview_masks
from .masking.functions import apply_mlm_mask as apply_mlm_mask
from .masking.functions import mlm_mask as mlm_mask
from .masking.functions import whole_word_spans as whole_word_spans
from .model.architectures import init_neighbours as init_neighbours
from .model.bert.checkpoint import hf_bert_encoder_sd as hf_bert_encoder_sd
from .model.bert.checkpoint import load_bert as load_bert
from .model.bert.checkpoint import load_hf_bert as load_hf_bert
from .model.bert.checkpoint import save_bert as save_bert
from .model.bert.config import BertConfig as BertConfig
from .model.bert.config import PCGBertConfig as PCGBertConfig
from .model.bert.electra import PCGElectraForPreTraining as PCGElectraForPreTraining
from .model.bert.models import PCGBertForMaskedLM as PCGBertForMaskedLM
from .model.bert.models import PCGBertForSequenceClassification as PCGBertForSequenceClassification
from .model.bert.models import PCGBertForTokenClassification as PCGBertForTokenClassification
from .model.bert.models import PCGBertModel as PCGBertModel
from .model.bert.plain import BertEncoder as BertEncoder
from .model.bert.plain import BertForMLM as BertForMLM
from .model.bert.plain import BertLayer as BertLayer
from .model.speed_up import speed_up as speed_up
from .pcg32 import PCG32 as PCG32
from .training.trainer import PCGMLMTrainer as PCGMLMTrainer

__version__: str
MASKED_LM_METRIC: str
