from expt.data.folds import split_fold as split_fold
from expt.data.samples import pack_clouds as pack_clouds
from expt.datasets.benchmarks.s3dis import S3DIS as S3DIS
from expt.datasets.benchmarks.scannet import ScanNet as ScanNet
from expt.datasets.benchmarks.semantickitti import SemanticKITTI as SemanticKITTI
from expt.datasets.benchmarks.shapenet_part import ShapeNetPart as ShapeNetPart
from expt.datasets.fashion_mnist import FashionMNIST as FashionMNIST
from expt.datasets.folders import CloudFolder as CloudFolder, ImageFolder as ImageFolder
from expt.datasets.modelnet import ModelNet as ModelNet
from expt.datasets.parts import Parts as Parts
from expt.datasets.sample_readers import sample_reader as sample_reader
from expt.datasets.shapes import GeneratedShapes as GeneratedShapes
from expt.surveys.folder import Survey as Survey
