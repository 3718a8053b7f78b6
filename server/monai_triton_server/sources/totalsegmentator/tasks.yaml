# TotalSegmentator's tasks, as its release 2.18 runs them. tasks.py says what each key means.
#
# Among names, `name<` stands for its left and then its right, `name>` for the reverse, and
# `name1..3` for name1, name2 and name3.
# A task without a `release` needs a licence. `coarser` lists a task's forms of one network.
# TotalSegmentator's own table states other margins, but its command crops with these.

total:
  subject: &main the main organs, bones, muscles and vessels
  parts:
    Dataset291_TotalSegmentator_part1_organs_1559subj: &organs
      spleen kidney> gallbladder liver stomach pancreas adrenal_gland> lung_upper_lobe_left
      lung_lower_lobe_left lung_upper_lobe_right lung_middle_lobe_right lung_lower_lobe_right
      esophagus trachea thyroid_gland small_bowel duodenum colon urinary_bladder prostate
      kidney_cyst<
    Dataset292_TotalSegmentator_part2_vertebrae_1532subj:
      sacrum vertebrae_S1 vertebrae_L5..1 vertebrae_T12..1 vertebrae_C7..1
    Dataset293_TotalSegmentator_part3_cardiac_1559subj: &cardiac
      heart aorta pulmonary_vein brachiocephalic_trunk subclavian_artery> common_carotid_artery>
      brachiocephalic_vein< atrial_appendage_left superior_vena_cava inferior_vena_cava
      portal_vein_and_splenic_vein iliac_artery< iliac_vena<
    Dataset294_TotalSegmentator_part4_muscles_1559subj: &muscles
      humerus< scapula< clavicula< femur< hip< spinal_cord gluteus_maximus< gluteus_medius<
      gluteus_minimus< autochthon< iliopsoas< brain skull
    Dataset295_TotalSegmentator_part5_ribs_1559subj: &ribs
      rib_left_1..12 rib_right_1..12 sternum costal_cartilages
  release: v2.0.0-weights
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: 1.5
  coarser:
    - mm: 3
      flag: --fast
      dataset: Dataset297_TotalSegmentator_total_3mm_1559subj
      trainer: nnUNetTrainer_4000epochs_NoMirroring
    - mm: 6
      flag: --fastest
      dataset: Dataset298_TotalSegmentator_total_6mm_1559subj
      trainer: nnUNetTrainer_4000epochs_NoMirroring

total_v3:
  subject: as total, with newer weights, and L6 in place of S1
  parts:
    Dataset831_TotalSegmentator_part1_organs_1830subj: *organs
    Dataset832_TotalSegmentator_part2_vertebrae_1559subj:
      sacrum vertebrae_L6..1 vertebrae_T12..1 vertebrae_C7..1
    Dataset833_TotalSegmentator_part3_cardiac_1830subj: *cardiac
    Dataset834_TotalSegmentator_part4_muscles_1830subj: *muscles
    Dataset835_TotalSegmentator_part5_ribs_1559subj: *ribs
  release: v3.0.0-weights
  terms: not stated yet
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: 1.5
  coarser:
    - mm: 3
      flag: --fast
      dataset: Dataset836_TotalSegmentator_total_3mm_1559subj
      trainer: nnUNetTrainer_4000epochs_NoMirroring
    - mm: 6
      flag: --fastest
      dataset: Dataset837_TotalSegmentator_total_6mm_1559subj
      trainer: nnUNetTrainer_4000epochs_NoMirroring

total_mr:
  subject: *main
  modality: MR
  parts:
    Dataset850_TotalSegMRI_part1_organs_1088subj:
      spleen kidney> gallbladder liver stomach pancreas adrenal_gland> lung< esophagus small_bowel
      duodenum colon urinary_bladder prostate sacrum vertebrae intervertebral_discs spinal_cord
      heart aorta inferior_vena_cava portal_vein_and_splenic_vein iliac_artery< iliac_vena<
    Dataset851_TotalSegMRI_part2_muscles_1088subj:
      humerus< scapula< clavicula< femur< hip< gluteus_maximus< gluteus_medius< gluteus_minimus<
      autochthon< iliopsoas< brain
  release: v2.5.0-weights
  trainer: nnUNetTrainer_2000epochs_NoMirroring
  spacing_mm: 1.5
  coarser:
    - {mm: 3, flag: --fast, dataset: Dataset852_TotalSegMRI_total_3mm_1088subj}
    - {mm: 6, flag: --fastest, dataset: Dataset853_TotalSegMRI_total_6mm_1088subj}

# The body and its tissues

body:
  subject: &body the trunk and the limbs
  parts:
    Dataset299_body_1559subj: body_trunc body_extremities
  release: v2.0.0-weights
  trainer: nnUNetTrainer
  spacing_mm: 1.5
  cleanup:
    - {_target_: KeepLargestPiece, value: 1}
    - {_target_: RemoveSmallPieces, value: 2, up_to_mm3: 50000}
  coarser:
    - {mm: 6, flag: --fast, dataset: Dataset300_body_6mm_1559subj}

body_mr:
  subject: *body
  modality: MR
  parts:
    Dataset597_mri_body_139subj: body_trunc body_extremities
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0
  spacing_mm: 1.5
  coarser:
    - {mm: 6, flag: --fast, dataset: Dataset598_mri_body_6mm_139subj}

trunk_cavities:
  subject: the cavities of the chest and the abdomen
  parts:
    Dataset343_mediastinum_1786subj: abdominal_cavity thoracic_cavity pericardium mediastinum
  release: v2.5.0-weights
  trainer: nnUNetTrainer
  spacing_mm: 1.5

breasts:
  subject: the breasts
  parts:
    Dataset527_breasts_1559subj: breast
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: 1.5

abdominal_muscles:
  subject: the muscles of the trunk, from T4 to L4
  parts:
    Dataset952_abdominal_muscles_167subj:
      pectoralis_major> rectus_abdominis> serratus_anterior> latissimus_dorsi> trapezius>
      external_oblique> internal_oblique> erector_spinae> transversospinalis> psoas_major>
      quadratus_lumborum>
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  configuration: 3d_fullres_high
  spacing_mm: [0.75, 0.75, 1]
  crop: {task: body_6mm, labels: body_trunc, margin_mm: 20}
  papers: [https://doi.org/10.1101/2025.01.13.25319967]

tissue_types:
  subject: &tissues fat and skeletal muscle
  parts:
    Dataset481_tissue_1559subj: subcutaneous_fat torso_fat skeletal_muscle
  trainer: nnUNetTrainer
  spacing_mm: 1.5

tissue_4_types:
  subject: fat and skeletal muscle, with the fat between muscles
  parts:
    Dataset485_tissue_4types_1559subj: subcutaneous_fat torso_fat skeletal_muscle intermuscular_fat
  trainer: nnUNetTrainer
  spacing_mm: 1.5

tissue_types_mr:
  subject: *tissues
  modality: MR
  parts:
    Dataset925_MRI_tissue_subset_903subj: subcutaneous_fat torso_fat skeletal_muscle
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: 1.5

thigh_shoulder_muscles: &thigh_shoulder_muscles
  subject: the muscles of the thighs and the shoulders
  parts:
    Dataset857_TotalSegMRI_thigh_shoulder_1088subj:
      quadriceps_femoris< thigh_medial_compartment< thigh_posterior_compartment< sartorius< deltoid
      supraspinatus infraspinatus subscapularis coracobrachial trapezius pectoralis_minor
      serratus_anterior teres_major triceps_brachii
  trainer: nnUNetTrainer_2000epochs_NoMirroring
  spacing_mm: 1.5

thigh_shoulder_muscles_mr:
  <<: *thigh_shoulder_muscles
  modality: MR

# The chest

lung_vessels:
  subject: the lungs' arteries, veins and airways
  parts:
    Dataset117_lung_airways_arteries_veins_282subj:
      lung_airways lung_airways_wall lung_arteries lung_veins
  release: v2.5.0-weights
  trainer: nnUNetTrainerSkeletonRecall
  spacing_mm: [0.703125, 0.703125, 1]
  crop:
    task: total_3mm
    labels: &lobes
      lung_upper_lobe_left lung_lower_lobe_left lung_upper_lobe_right lung_middle_lobe_right
      lung_lower_lobe_right
    margin_mm: 20
  papers: [https://arxiv.org/abs/2404.03010]

lung_vessels_LEGACY:
  subject: the lungs' vessels and airways, by the earlier model
  parts:
    Dataset258_lung_vessels_248subj: lung_vessels lung_trachea_bronchia
  release: v2.0.0-weights
  trainer: nnUNetTrainer
  crop: &lungs {task: total_6mm, labels: *lobes, margin_mm: 20}
  papers: [https://www.sciencedirect.com/science/article/pii/S0720048X22001097]

lung_nodules:
  subject: the lungs and their nodules
  parts:
    Dataset913_lung_nodules: lung lung_nodules
  release: v2.5.0-weights
  trainer: nnUNetTrainer_MOSAIC_1k_QuarterLR_NoMirroring
  spacing_mm: 1.5
  crop: *lungs

pleural_pericard_effusion:
  subject: pleural and pericardial effusion
  parts:
    Dataset315_thoraxCT: lung_pleural pleural_effusion pericardial_effusion
  release: v2.0.0-weights
  trainer: nnUNetTrainer
  folds: null
  crop: *lungs
  papers:
    - https://doi.org/10.1097/RLI.0000000000000869
    - https://doi.org/10.3390/diagnostics12051045

heartchambers_highres:
  subject: the heart's chambers, its muscle and its great arteries
  parts:
    Dataset301_heart_highres_1559subj:
      heart_myocardium heart_atrium_left heart_ventricle_left heart_atrium_right
      heart_ventricle_right aorta pulmonary_artery
  trainer: nnUNetTrainer
  crop: {task: total_3mm, labels: heart, margin_mm: 20}
  confine: {task: total_3mm, labels: heart aorta inferior_vena_cava, margin_mm: 10}

coronary_arteries:
  subject: the coronary arteries
  parts:
    Dataset509_coronary_arteries_cm_nativ_400subj_SKELETON: coronary_arteries
  trainer: nnUNetTrainerSkeletonRecall
  configuration: 3d_fullres_high
  spacing_mm: 0.7
  crop: &heart {task: total_6mm, labels: heart, margin_mm: 20}

coronary_arteries_LEGACY:
  subject: the coronary arteries, by the earlier model
  parts:
    Dataset507_coronary_arteries_cm_nativ_400subj: coronary_arteries
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  configuration: 3d_fullres_high
  spacing_mm: 0.7
  crop: *heart

aortic_sinuses:
  subject: the aortic valve's cusps and the outflow tract
  parts:
    Dataset920_aortic_sinuses_cm_nativ_400subj:
      left_ventricular_outflow_tract right_coronary_cusp left_coronary_cusp non_coronary_cusp
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  configuration: 3d_fullres_high
  spacing_mm: 0.7
  crop: *heart

aorta_annulus:
  subject: two landmarks of the aortic root, in a scan cut to the aorta
  parts:
    Dataset713_annulus_proper_48subj: annulus_proper sinotubular_junction
  trainer: nnUNetTrainer_DASegOrd0
  configuration: 3d_fullres_high
  folds: &five ["0", "1", "2", "3", "4"]
  spacing_mm: 0.8

aortic_dissection:
  subject: the true and the false lumen, in a scan cut to the aorta
  parts:
    Dataset716_aorta_true_false_lumen_171subj: aorta_true_lumen aorta_false_lumen
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  configuration: 3d_fullres_high
  folds: *five
  spacing_mm: 0.8

pulmonary_artery_landmarks:
  subject: landmarks of the pulmonary artery and the aortic root
  parts:
    Dataset514_annulus_pulmonary_70subj:
      annulus sinotubular_junction pul_annulus pul_sinotubular_junction pul_bifurcation
      pul_left_start pul_right_start
  trainer: nnUNetTrainer
  folds: *five
  spacing_mm: [0.7802734375, 0.7802734375, 1]

# The abdomen

liver_segments:
  subject: &couinaud the liver's segments, after Couinaud
  parts:
    Dataset570_ct_liver_segments: liver_segment_1..8
  release: v2.5.0-weights
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: [0.8046879768371582, 0.8046879768371582, 1.5]
  crop: &liver {task: total_6mm, labels: liver, margin_mm: 20}
  papers: [https://doi.org/10.1007/978-3-030-32692-0_32]

liver_segments_mr:
  subject: *couinaud
  modality: MR
  parts:
    Dataset576_mri_liver_segments_120subj: liver_segment_1..8
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: [1.1250001788139343, 1.1875, 3]
  crop: &liver_mr {task: total_mr_3mm, labels: liver, margin_mm: 20}

liver_vessels:
  subject: the liver's vessels and tumours
  parts:
    Dataset008_HepaticVessel: liver_vessels liver_tumor
  release: v2.4.0-weights
  trainer: nnUNetTrainer
  crop: *liver
  papers: [https://arxiv.org/abs/1902.09063]

liver_lesions:
  subject: lesions of the liver
  parts:
    Dataset591_ct_liver_lesions_842subj: liver_lesions
  release: v2.5.0-weights
  trainer: nnUNetTrainer
  configuration: 3d_fullres_high
  spacing_mm: [0.75, 0.75, 1]
  crop: {task: total_3mm, labels: liver, margin_mm: 20}
  papers: &lesions [https://doi.org/10.1007/s10278-025-01716-y]

liver_lesions_mr:
  subject: lesions of the liver
  modality: MR
  parts:
    Dataset589_ct_mri_liver_lesions_750subj: liver_lesions
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0
  spacing_mm: [0.8603515625, 0.857421875, 1]
  crop: *liver_mr
  papers: *lesions

kidney_cysts:
  subject: cysts of the kidneys
  parts:
    Dataset789_kidney_cyst_501subj: kidney_cyst<
  dropped: 2
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: 1.5
  crop: {task: total_6mm, labels: kidney< liver spleen colon, margin_mm: 20}

renal_arteries:
  subject: the abdominal aorta's branches, in a scan cut to the aorta
  parts:
    Dataset710_renal_arteries_127subj: celiac_trunk superior_mesenteric_artery renal_arteries
  dropped: 1
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: 1.5

# The bones

vertebrae_body:
  subject: the vertebral bodies as one label, and the discs
  parts:
    Dataset305_vertebrae_discs_1559subj: vertebrae_body intervertebral_discs
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0
  spacing_mm: 1.5

vertebrae_pp: &vertebrae_pp
  subject: each vertebral body
  parts:
    Dataset803_TotalSegmentator_vertebrae_inner_1559subj:
      vertebrae_C1..7 vertebrae_T1..12 vertebrae_L1..5
  release: v2.5.0-weights
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: 1.5
  cleanup:
    - &renumber {_target_: RenumberVertebrae, lowest: 24, least_mm3: 100}
    - &grow {_target_: GrowLabels, radius_mm: 3}

vertebrae_pp_refined:
  <<: *vertebrae_pp
  subject: each vertebral body, with sharper borders
  cleanup: [*renumber, *grow, {_target_: GrowLabels, radius_mm: 2, on_scan_grid: true}]
  confine: {task: vertebrae_body, labels: vertebrae_body, margin_mm: 0}

vertebrae_mr:
  subject: each vertebra, and the sacrum
  modality: MR
  parts:
    Dataset756_mri_vertebrae_1076subj: sacrum vertebrae_L5..1 vertebrae_T12..1 vertebrae_C7..1
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: 1.5

hip_implant:
  subject: hip implants
  parts:
    Dataset260_hip_implant_71subj: hip_implant
  release: v2.0.0-weights
  trainer: nnUNetTrainer
  crop: {task: total_6mm, labels: femur< hip<, margin_mm: 20}

appendicular_bones:
  subject: the bones of the lower legs, feet, forearms and hands
  parts:
    Dataset304_appendicular_bones_ext_1559subj:
      patella tibia fibula tarsal metatarsal phalanges_feet ulna radius carpal metacarpal
      phalanges_hand
  dropped: 4
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: 1.5

appendicular_bones_mr:
  subject: the bones of the lower legs, feet and forearms
  modality: MR
  parts:
    Dataset855_TotalSegMRI_appendicular_bones_1088subj:
      patella tibia fibula tarsal metatarsal phalanges_feet ulna radius
  trainer: nnUNetTrainer_2000epochs_NoMirroring
  spacing_mm: 1.5

# The head and the neck

cerebral_bleed:
  subject: intracerebral haemorrhage
  parts:
    Dataset150_icb_v0: intracerebral_hemorrhage
  release: v2.0.0-weights
  trainer: nnUNetTrainer
  crop: &brain {task: total_6mm, labels: brain, margin_mm: 20}
  papers: [https://www.mdpi.com/2077-0383/12/7/2631]

ventricle_parts:
  subject: the parts of the brain's ventricles
  parts:
    Dataset552_ventricle_parts_38subj:
      ventricle_frontal_horn_left ventricle_occipital_horn_left ventricle_body_left
      ventricle_temporal_horn_left ventricle_trigone_left ventricle_frontal_horn_right
      ventricle_occipital_horn_right ventricle_body_right ventricle_temporal_horn_right
      ventricle_trigone_right third_ventricle fourth_ventricle
  release: v2.5.0-weights
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: [0.4384765625, 0.4345703125, 1]
  crop: *brain

brain_structures:
  subject: the brain's lobes, nuclei and fluid spaces
  parts:
    Dataset409_neuro_550subj:
      brainstem subarachnoid_space venous_sinuses septum_pellucidum cerebellum caudate_nucleus
      lentiform_nucleus insular_cortex internal_capsule ventricle central_sulcus frontal_lobe
      parietal_lobe occipital_lobe temporal_lobe thalamus
  trainer: nnUNetTrainer_DASegOrd0
  configuration: 3d_fullres_high
  spacing_mm: [0.5, 0.5, 1]
  crop: *brain
  papers: [https://doi.org/10.1148/ryai.2020190183]

brain_aneurysm:
  subject: aneurysms of the brain, only in time-of-flight MR
  modality: MR
  parts:
    Dataset615_MAXIMUS: brain_aneurysm
  release: v2.5.0-weights
  terms: CC-BY-NC-4.0
  trainer: nnUNetTrainerDiceTopK10Loss_2000epochs
  folds: null
  spacing_mm: [0.390625, 0.390625, 0.5000016391277313]
  papers: [https://doi.org/10.1007/s10278-025-01533-3]

head_glands_cavities:
  subject: the eyes, salivary glands, pharynx and cavities of the head
  parts:
    Dataset775_head_glands_cavities_492subj:
      eye< eye_lens< optic_nerve< parotid_gland< submandibular_gland> nasopharynx oropharynx
      hypopharynx nasal_cavity> auditory_canal> soft_palate hard_palate
  <<: &head_and_neck
    release: v2.3.0-weights
    trainer: nnUNetTrainer_DASegOrd0_NoMirroring
    configuration: 3d_fullres_high
    spacing_mm: [0.75, 0.75, 1]
  crop: &skull {task: total_6mm, labels: skull, margin_mm: 20}
  papers: &neck_paper [https://www.mdpi.com/2072-6694/16/2/415]

head_muscles:
  subject: the muscles of chewing, and the tongue
  parts:
    Dataset777_head_muscles_492subj:
      masseter> temporalis> lateral_pterygoid> medial_pterygoid> tongue digastric>
  <<: *head_and_neck
  crop: *skull

headneck_bones_vessels:
  subject: the larynx, and small bones and vessels of the neck
  parts:
    Dataset776_headneck_bones_vessels_492subj:
      larynx_air thyroid_cartilage hyoid cricoid_cartilage zygomatic_arch> styloid_process>
      internal_carotid_artery> internal_jugular_vein>
  <<: *head_and_neck
  crop: &neck
    task: total_6mm
    labels: clavicula< vertebrae_C1 vertebrae_C5 vertebrae_T1 vertebrae_T4
    margin_mm: 20
  papers: *neck_paper

headneck_muscles:
  subject: the muscles of the neck
  parts:
    Dataset778_headneck_muscles_part1_492subj:
      sternocleidomastoid> superior_pharyngeal_constrictor middle_pharyngeal_constrictor
      inferior_pharyngeal_constrictor trapezius> platysma> levator_scapulae>
    Dataset779_headneck_muscles_part2_492subj:
      anterior_scalene> middle_scalene> posterior_scalene> sterno_thyroid> thyrohyoid> prevertebral>
  <<: *head_and_neck
  crop: *neck
  papers: *neck_paper

oculomotor_muscles:
  subject: the eyeballs, their muscles and the optic nerves
  parts:
    Dataset351_oculomotor_muscles_18subj:
      skull eyeball_right lateral_rectus_muscle_right superior_oblique_muscle_right
      levator_palpebrae_superioris_right superior_rectus_muscle_right medial_rectus_muscle_left
      inferior_oblique_muscle_right inferior_rectus_muscle_right optic_nerve_left eyeball_left
      lateral_rectus_muscle_left superior_oblique_muscle_left levator_palpebrae_superioris_left
      superior_rectus_muscle_left medial_rectus_muscle_right inferior_oblique_muscle_left
      inferior_rectus_muscle_left optic_nerve_right
  release: v2.4.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: [0.47251562774181366, 0.47251562774181366, 0.8500002026557922]
  crop: *skull

craniofacial_structures:
  subject: the skull, mandible, rows of teeth and sinuses
  parts:
    Dataset115_mandible:
      mandible teeth_lower skull head sinus_maxillary sinus_frontal teeth_upper
  release: v2.5.0-weights
  trainer: nnUNetTrainer_DASegOrd0_NoMirroring
  spacing_mm: 0.5
  crop: *skull
  papers: ["https://www.ijoms.com/article/S0901-5027(25)01499-7/fulltext"]

teeth:
  subject: each tooth and its pulp, the jaws and their canals
  parts:
    Dataset113_ToothFairy3:
      lower_jawbone upper_jawbone left_inferior_alveolar_canal right_inferior_alveolar_canal
      left_maxillary_sinus right_maxillary_sinus pharynx bridge crown implant
      upper_right_central_incisor_fdi11 upper_right_lateral_incisor_fdi12 upper_right_canine_fdi13
      upper_right_first_premolar_fdi14 upper_right_second_premolar_fdi15
      upper_right_first_molar_fdi16 upper_right_second_molar_fdi17 upper_right_third_molar_fdi18
      upper_left_central_incisor_fdi21 upper_left_lateral_incisor_fdi22 upper_left_canine_fdi23
      upper_left_first_premolar_fdi24 upper_left_second_premolar_fdi25 upper_left_first_molar_fdi26
      upper_left_second_molar_fdi27 upper_left_third_molar_fdi28 lower_left_central_incisor_fdi31
      lower_left_lateral_incisor_fdi32 lower_left_canine_fdi33 lower_left_first_premolar_fdi34
      lower_left_second_premolar_fdi35 lower_left_first_molar_fdi36 lower_left_second_molar_fdi37
      lower_left_third_molar_fdi38 lower_right_central_incisor_fdi41
      lower_right_lateral_incisor_fdi42 lower_right_canine_fdi43 lower_right_first_premolar_fdi44
      lower_right_second_premolar_fdi45 lower_right_first_molar_fdi46 lower_right_second_molar_fdi47
      lower_right_third_molar_fdi48 left_mandibular_incisive_canal_fdi103
      right_mandibular_incisive_canal_fdi104 lingual_canal upper_right_central_incisor_pulp_fdi111
      upper_right_lateral_incisor_pulp_fdi112 upper_right_canine_pulp_fdi113
      upper_right_first_premolar_pulp_fdi114 upper_right_second_premolar_pulp_fdi115
      upper_right_first_molar_pulp_fdi116 upper_right_second_molar_pulp_fdi117
      upper_right_third_molar_pulp_fdi118 upper_left_central_incisor_pulp_fdi121
      upper_left_lateral_incisor_pulp_fdi122 upper_left_canine_pulp_fdi123
      upper_left_first_premolar_pulp_fdi124 upper_left_second_premolar_pulp_fdi125
      upper_left_first_molar_pulp_fdi126 upper_left_second_molar_pulp_fdi127
      upper_left_third_molar_pulp_fdi128 lower_left_central_incisor_pulp_fdi131
      lower_left_lateral_incisor_pulp_fdi132 lower_left_canine_pulp_fdi133
      lower_left_first_premolar_pulp_fdi134 lower_left_second_premolar_pulp_fdi135
      lower_left_first_molar_pulp_fdi136 lower_left_second_molar_pulp_fdi137
      lower_left_third_molar_pulp_fdi138 lower_right_central_incisor_pulp_fdi141
      lower_right_lateral_incisor_pulp_fdi142 lower_right_canine_pulp_fdi143
      lower_right_first_premolar_pulp_fdi144 lower_right_second_premolar_pulp_fdi145
      lower_right_first_molar_pulp_fdi146 lower_right_second_molar_pulp_fdi147
      lower_right_third_molar_pulp_fdi148
  release: v2.5.0-weights
  trainer: nnUNetTrainer_onlyMirror01
  configuration: 3d_lowres_high
  spacing_mm: 0.5
  crop: {task: craniofacial_structures, labels: teeth_lower teeth_upper, margin_mm: 10}
  papers:
    - https://openaccess.thecvf.com/content/CVPR2025/html/Bolelli_Segmenting_Maxillofacial_Structures_in_CBCT_Volumes_CVPR_2025_paper.html

face:
  subject: &face the region of the face, for anonymising
  parts:
    Dataset303_face_1559subj: face
  trainer: nnUNetTrainerNoMirroring
  spacing_mm: 1.5

face_mr:
  subject: *face
  modality: MR
  parts:
    Dataset856_TotalSegMRI_face_1088subj: face
  dropped: 2
  trainer: nnUNetTrainer_2000epochs_NoMirroring
  spacing_mm: 1.5
