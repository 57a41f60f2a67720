"""These are the methods that a recipe can name. docs/methods.md says which to choose."""

from facenoise.methods.apl import APL
from facenoise.methods.arcface import CE, ArcFace
from facenoise.methods.boundaryface import BoundaryFace
from facenoise.methods.co_teaching import CoTeaching, CoTeachingPlus
from facenoise.methods.dense_extended_t import DenseExtendedT
from facenoise.methods.dividemix import DivideMix
from facenoise.methods.dmi import DMI
from facenoise.methods.evidentialmix import EvidentialMix
from facenoise.methods.extended_t import ExtendedT
from facenoise.methods.forward import Forward, TRevision
from facenoise.methods.gce import GCE
from facenoise.methods.ilon import ILON
from facenoise.methods.jocor import JoCoR
from facenoise.methods.nlnl import NLNL
from facenoise.methods.rog import RoG
from facenoise.methods.s2e import S2E
from facenoise.methods.sub_center import SubCenter
from facenoise.methods.triage import Triage

__all__ = [
    "APL",
    "CE",
    "DMI",
    "GCE",
    "ILON",
    "NLNL",
    "S2E",
    "ArcFace",
    "BoundaryFace",
    "CoTeaching",
    "CoTeachingPlus",
    "DenseExtendedT",
    "DivideMix",
    "EvidentialMix",
    "ExtendedT",
    "Forward",
    "JoCoR",
    "RoG",
    "SubCenter",
    "TRevision",
    "Triage",
]
