"""The names of labels that DICOM's anatomical segmentation types (CID 7192) lack, and their codes."""

from collections.abc import Iterator

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code


def _sct(value: str, meaning: str) -> Code:
    return Code(value, "SCT", meaning)


ANATOMICAL, ABNORMAL = codes.SCT.AnatomicalStructure, codes.SCT.MorphologicallyAbnormalStructure
_TISSUE, _OBJECT = codes.SCT.Tissue, _sct("260787004", "Physical object")
_FAT, _PHALANX = _sct("55603005", "Fat"), _sct("28641004", "Phalanx")
_EFFUSION, _IMPLANT = _sct("41699000", "Effusion"), _sct("40388003", "Implant")
_AORTA, _VESSEL = _sct("15825003", "Aorta"), _sct("59820001", "Blood vessel")
_PULP = _sct("26671000", "Pulp of tooth")

# Other names for what CID 7192 holds, with pydicom's keywords.
SYNONYMS = {
    "brachiocephalic trunk": "InnominateArtery",
    "brachiocephalic vein": "InnominateVein",
    "iliac vena": "IliacVein",
    "small bowel": "SmallIntestine",
    "thyroid gland": "Thyroid",
    "urinary bladder": "Bladder",
}
STRUCTURES = {
    # The head and the neck
    "anterior scalene": _sct("50755001", "Scalenus anterior muscle"),
    "auditory canal": _sct("84301002", "External auditory canal"),
    "cricoid cartilage": _sct("8600008", "Cricoid cartilage"),
    "digastric": _sct("52410001", "Digastric muscle"),
    "frontal sinus": _sct("55060009", "Frontal sinus"),
    "hard palate": _sct("90228003", "Hard palate"),
    "hyoid": _sct("21387005", "Hyoid bone"),
    "inferior pharyngeal constrictor": _sct("80461005", "Inferior pharyngeal constrictor muscle"),
    "lateral pterygoid": _sct("88938001", "Lateral pterygoid muscle"),
    "levator scapulae": _sct("11327007", "Levator scapulae muscle"),
    "lower jawbone": _sct("91609006", "Mandible"),
    "lower teeth": _sct("88176008", "Mandibular dental arch"),
    "masseter": _sct("79368004", "Masseter muscle"),
    "maxillary sinus": _sct("15924003", "Maxillary sinus"),
    "medial pterygoid": _sct("85002005", "Medial pterygoid muscle"),
    "middle pharyngeal constrictor": _sct("66138004", "Middle pharyngeal constrictor muscle"),
    "middle scalene": _sct("38630006", "Scalenus medius muscle"),
    "nasal cavity": _sct("279549004", "Nasal cavity"),
    "oropharynx": _sct("31389004", "Oropharynx"),
    "platysma": _sct("18252004", "Platysma muscle"),
    "posterior scalene": _sct("58162002", "Scalenus posterior muscle"),
    "prevertebral": _sct("714472006", "Anterior vertebral muscle of neck"),
    "sterno thyroid": _sct("1087003", "Sternothyroid muscle"),
    "sternocleidomastoid": _sct("22823000", "Sternocleidomastoid muscle"),
    "styloid process": _sct("279226000", "Styloid process of skull"),
    "superior pharyngeal constrictor": _sct("82182001", "Superior pharyngeal constrictor muscle"),
    "temporalis": _sct("52927003", "Temporalis muscle"),
    "thyrohyoid": _sct("113226007", "Thyrohyoid muscle"),
    "thyroid cartilage": _sct("52940008", "Thyroid cartilage"),
    "upper jawbone": _sct("70925003", "Maxilla"),
    "upper teeth": _sct("39481002", "Maxillary dental arch"),
    "zygomatic arch": _sct("51204001", "Zygomatic arch"),
    # The eye
    "eye lens": _sct("78076003", "Lens"),
    "inferior oblique muscle": _sct("57516003", "Inferior oblique muscle"),
    "inferior rectus muscle": _sct("47869003", "Inferior rectus muscle"),
    "lateral rectus muscle": _sct("31836009", "Lateral rectus muscle"),
    "levator palpebrae superioris": _sct("58641002", "Levator palpebrae superioris muscle"),
    "medial rectus muscle": _sct("24937009", "Medial rectus muscle"),
    "optic nerve": _sct("18234004", "Optic nerve"),
    "superior oblique muscle": _sct("66041005", "Superior oblique muscle"),
    "superior rectus muscle": _sct("5815008", "Superior rectus muscle"),
    # The brain
    "central sulcus": _sct("28294002", "Central sulcus"),
    "insular cortex": _sct("36169008", "Insula"),
    "internal capsule": _sct("85637007", "Internal capsule"),
    "lentiform nucleus": _sct("41648007", "Lentiform nucleus"),
    "septum pellucidum": _sct("70146006", "Septum pellucidum"),
    "venous sinuses": _sct("80334009", "Venous sinus"),
    "ventricle body": _sct("34803007", "Body of lateral ventricle"),
    "ventricle frontal horn": _sct("30399003", "Anterior horn of lateral ventricle"),
    "ventricle occipital horn": _sct("52943005", "Posterior horn of lateral ventricle"),
    "ventricle temporal horn": _sct("53118009", "Inferior horn of lateral ventricle"),
    # The heart, the vessels and the airways
    "atrial appendage": _sct("68786006", "Auricular appendage"),
    "celiac trunk": _sct("57850000", "Celiac artery"),
    "coronary arteries": _sct("41801008", "Coronary artery"),
    "heart atrium left": _sct("82471001", "Left atrium"),
    "heart atrium right": _sct("73829009", "Right atrium"),
    "heart myocardium": _sct("74281007", "Myocardium"),
    "heart ventricle left": _sct("87878005", "Left ventricle of heart"),
    "heart ventricle right": _sct("53085002", "Right ventricle of heart"),
    "left ventricular outflow tract": _sct("13418002", "Left ventricle outflow tract"),
    "lung airways": _sct("110726009", "Trachea and bronchus"),
    "lung arteries": _sct("81040000", "Pulmonary artery"),
    "lung trachea bronchia": _sct("110726009", "Trachea and bronchus"),
    "lung veins": _sct("122972007", "Pulmonary vein"),
    "portal vein and splenic vein": _sct("110765007", "Portal vein and splenic vein"),
    "pul annulus": _sct("90318009", "Pulmonic ring"),
    "renal arteries": _sct("2841007", "Renal artery"),
    "sinotubular junction": _sct("443167003", "Aortic sinotubular junction"),
    # The liver
    "liver segment 1": _sct("71133005", "Couinaud hepatic segment I"),
    "liver segment 2": _sct("277956007", "Couinaud hepatic segment II"),
    "liver segment 3": _sct("277957003", "Couinaud hepatic segment III"),
    "liver segment 4": _sct("277958008", "Couinaud hepatic segment IV"),
    "liver segment 5": _sct("277959000", "Couinaud hepatic segment V"),
    "liver segment 6": _sct("277960005", "Couinaud hepatic segment VI"),
    "liver segment 7": _sct("277961009", "Couinaud hepatic segment VII"),
    "liver segment 8": _sct("277962002", "Couinaud hepatic segment VIII"),
    # The trunk
    "abdominal cavity": _sct("52731004", "Abdominal cavity"),
    "autochthon": _sct("244849004", "Deep muscle of back"),
    "body trunc": _sct("22943007", "Trunk"),
    "erector spinae": _sct("44947003", "Erector spinae muscle"),
    "iliopsoas": _sct("68455001", "Iliopsoas muscle"),
    "intervertebral disc": _sct("360499006", "Intervertebral disc"),
    "latissimus dorsi": _sct("15665001", "Latissimus dorsi muscle"),
    "pectoralis major": _sct("60005003", "Pectoralis major muscle"),
    "pectoralis minor": _sct("18686000", "Pectoralis minor muscle"),
    "rib 1": _sct("48535007", "First rib"),
    "rib 2": _sct("78247007", "Second rib"),
    "rib 3": _sct("25888004", "Third rib"),
    "rib 4": _sct("25523003", "Fourth rib"),
    "rib 5": _sct("15339008", "Fifth rib"),
    "rib 6": _sct("59558009", "Sixth rib"),
    "rib 7": _sct("24915002", "Seventh rib"),
    "rib 8": _sct("5953002", "Eighth rib"),
    "rib 9": _sct("22565002", "Ninth rib"),
    "rib 10": _sct("77644006", "Tenth rib"),
    "rib 11": _sct("58830002", "Eleventh rib"),
    "rib 12": _sct("43993008", "Twelfth rib"),
    "s1 vertebra": _sct("65985001", "S1 vertebra"),
    "serratus anterior": _sct("18346003", "Serratus anterior muscle"),
    "skeletal muscle": _sct("127954009", "Skeletal muscle"),
    "thoracic cavity": _sct("43799004", "Thoracic cavity"),
    "trapezius": _sct("31764008", "Trapezius muscle"),
    "vertebrae body": _sct("3572006", "Vertebral body"),
    # The limbs
    "body extremities": _sct("66019005", "Extremity"),
    "carpal": _sct("83936004", "Carpus"),
    "coracobrachial": _sct("44202005", "Coracobrachialis muscle"),
    "deltoid": _sct("35259002", "Deltoid muscle"),
    "gluteus maximus": _sct("181674001", "Gluteus maximus muscle"),
    "gluteus medius": _sct("78333006", "Gluteus medius muscle"),
    "gluteus minimus": _sct("75297007", "Gluteus minimus muscle"),
    "infraspinatus": _sct("72573008", "Infraspinatus muscle"),
    "metacarpal": _sct("36455000", "Metacarpal"),
    "metatarsal": _sct("53884002", "Metatarsal"),
    "quadriceps femoris": _sct("21989003", "Quadriceps femoris muscle"),
    "radius": _sct("62413002", "Radius"),
    "sartorius": _sct("12595009", "Sartorius muscle"),
    "subscapularis": _sct("90588001", "Subscapularis muscle"),
    "supraspinatus": _sct("6423006", "Supraspinatus muscle"),
    "tarsal": _sct("108371006", "Tarsus"),
    "teres major": _sct("1193009", "Teres major muscle"),
    "thigh medial compartment": _sct("1179657002", "Medial muscle of thigh"),
    "thigh posterior compartment": _sct("128511007", "Posterior muscle of thigh"),
    "tibia": _sct("12611008", "Tibia"),
    "triceps brachii": _sct("40284004", "Triceps brachii muscle"),
    "ulna": _sct("23416004", "Ulna"),
}
# The category and the type of what may lie in any organ, as in `liver_tumor`.
IN_ANY_ORGAN = {
    "aneurysm": (ABNORMAL, _sct("85659009", "Aneurysm")),
    "cyst": (ABNORMAL, codes.SCT.Cyst),
    "lesion": (ABNORMAL, _sct("52988006", "Lesion")),
    "nodule": (ABNORMAL, _sct("27925004", "Nodule")),
    "tumor": (ABNORMAL, _sct("108369006", "Neoplasm")),
    "vessels": (ANATOMICAL, _VESSEL),
}
_TEETH = (
    *("central incisor", "lateral incisor", "canine", "first premolar", "second premolar"),
    *("first molar", "second molar", "third molar"),
)


def _teeth() -> Iterator[tuple[str, tuple[Code, Code, Code | None]]]:
    """Yield each permanent tooth and its pulp. Only its FDI number tells it from a milk tooth."""
    quadrants = ("upper right", "upper left", "lower left", "lower right")
    for quadrant, place in enumerate(quadrants, 1):
        start = place.replace("upper", "permanent maxillary").replace("lower", "mandibular")
        for number, kind in enumerate(_TEETH, 1):
            keyword = f"{start} {kind} tooth".title().replace(" ", "")
            keyword = keyword.replace("MandibularLeftLateralIncisor", "MandibularLeftLateral")
            tooth = codes.cid4018.concepts[keyword]
            yield f"{place} {kind} fdi{quadrant}{number}", (ANATOMICAL, tooth, None)
            yield f"{place} {kind} pulp fdi1{quadrant}{number}", (ANATOMICAL, _PULP, tooth)


# The category, the type and the region of names that have no side, or have it in their code.
WHOLE_NAMES: dict[str, tuple[Code, Code, Code | None]] = {
    "aorta false lumen": (ABNORMAL, codes.DCM.FalseLumen, _AORTA),
    "aorta true lumen": (ANATOMICAL, codes.DCM.TrueLumen, _AORTA),
    "hip implant": (_OBJECT, _IMPLANT, _sct("24136001", "Hip joint")),
    "implant": (_OBJECT, _IMPLANT, None),
    "intermuscular fat": (_TISSUE, _FAT, None),
    "intracerebral hemorrhage": (
        ABNORMAL,
        _sct("50960005", "Hemorrhage"),
        _sct("12738006", "Brain"),
    ),
    "larynx air": (
        _sct("91720002", "Body substance"),
        _sct("15158005", "Air"),
        _sct("4596009", "Larynx"),
    ),
    "lung covid infiltrate": (ABNORMAL, _sct("47351003", "Infiltrate"), _sct("39607008", "Lung")),
    "pericardial effusion": (ABNORMAL, _EFFUSION, _sct("25489000", "Pericardial cavity")),
    "phalanges feet": (ANATOMICAL, _PHALANX, _sct("56459004", "Foot")),
    "phalanges hand": (ANATOMICAL, _PHALANX, _sct("85562004", "Hand")),
    "pleural effusion": (ABNORMAL, _EFFUSION, _sct("91381003", "Pleural cavity")),
    "subcutaneous fat": (_TISSUE, _sct("67769002", "Subcutaneous fatty tissue"), None),
    "torso fat": (_TISSUE, _FAT, STRUCTURES["body trunc"]),
    **dict(_teeth()),
}
