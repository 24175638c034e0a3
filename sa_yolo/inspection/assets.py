"""Assign images and findings to assets. Without an asset list, images are grouped by camera stop or by directory."""

import re
from collections import defaultdict
from collections.abc import Sequence

from sa_yolo.inspection.asset_diagnostics import explain_unmatched_assets
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.camera_geometry import compute_footprint, get_rangefinder_target, is_in_horizontal_view
from sa_yolo.inspection.image_groups import CameraStops, get_directory_names, parse_source_path
from sa_yolo.inspection.orthomosaic_coverage import remove_uncovered_assets
from sa_yolo.inspection.positions import GPS_ERROR
from sa_yolo.inspection.survey import Finding, Position, SurveyImage

MAX_ASSET_DISTANCE = 60.0  # in metres; a farther asset is at most a candidate
NO_ASSET = "Not at any asset"
_EARLIER_SUFFIX = ", in the earlier survey"
_MAX_NAMED_CANDIDATE_COUNT = 6


class AssetIndex:
    """A survey's assets and their images.

    Args:
        user_assets: The user's asset list. If it is empty, `images` are grouped by camera stop, or else by directory.
        images: The survey's images.

    Attributes:
        assets: The assets by name, in order.
        images: The images that show each asset, by asset name. An image is in several only if it shows several
            listed assets.
        directories: The name of each source's directory, relative to the common ancestor.
        is_user_provided: Whether `user_assets` is non-empty.
        warnings: Why the asset list matches no image, if it does not.
    """

    def __init__(self, user_assets: Sequence[Asset], images: Sequence[SurveyImage]) -> None:
        self.assets = {asset.name: asset for asset in user_assets}
        self.images: dict[str, set[SurveyImage]] = defaultdict(set)
        self.directories = get_directory_names(images)
        self.is_user_provided = bool(user_assets)
        self.warnings: list[str] = []
        self._listed_names = set(self.assets)
        self._names_by_tokens = {_tokenize_name(asset.name): asset.name for asset in user_assets}
        self._candidate_names: dict[str, dict[str, None]] = defaultdict(dict)  # ordered sets
        # The group or the probable asset of each image that no footprint or finding has tied to a listed asset.
        self._presumed_names: dict[SurveyImage, str] = {}
        if user_assets:
            from sa_yolo.inspection.asset_locator import AssetLocator  # `predict` does not need shapely

            self._locator = AssetLocator(user_assets)
            matched_count = sum(map(self._assign_image, images))
            if not matched_count:
                self._warn_about_unmatched_list(user_assets, images)
        else:
            self._stops = CameraStops(images, self.directories)
            for image in images:
                group = self._stops.stop_by_image.get(image) or Asset(self.directories[image.source])
                self.assets.setdefault(group.name, group)
                self._presume_asset(image, group.name)

    def is_listed(self, name: str) -> bool:
        """Return whether `name` is in the user's asset list."""
        return name in self._listed_names

    def get_candidate_names(self, name: str) -> list[str]:
        """Return the listed assets that an ambiguous result of `find_asset_name` stands for, or else []."""
        return list(self._candidate_names.get(name, ()))

    def get_criticality(self, name: str) -> float | None:
        """Return the criticality of the asset `name`, or the highest among its candidates."""
        assets = (self.assets.get(candidate) for candidate in self.get_candidate_names(name) or [name])
        return max((asset.criticality for asset in assets if asset and asset.criticality is not None), default=None)

    def assign_finding(self, finding: Finding) -> None:
        """Set `finding.asset`. If that is a listed asset, the images that locate the finding count for it."""
        finding.asset = self.find_asset_name(finding)
        if self.is_listed(finding.asset):
            is_geolocated = finding.position.uncertainty is not None
            for observation in finding.observations if is_geolocated else [finding.best]:
                self._confirm_asset(observation.image, finding.asset)

    def find_asset_name(self, finding: Finding) -> str:
        """Return the name of the asset of `finding`, which may be from an earlier survey.

        If the position's uncertainty allows several assets, return a name such as "T1 or T2".
        """
        if not self.is_user_provided:
            return self._find_group_name(finding)
        named_asset = self._match_asset_by_path(finding.best.image)
        names = [asset.name for asset in self._find_candidates(finding.position, finding.best.image)]
        if not names:
            # The earlier name stays, unless both positions are known and contradict it.
            is_kept = self.is_listed(finding.asset) and not (
                finding.position.location and self.assets[finding.asset].location
            )
            return named_asset or (finding.asset if is_kept else NO_ASSET)
        if len(names) == 1 or named_asset in names:
            return named_asset if named_asset in names else names[0]
        displayed = sorted(names[:_MAX_NAMED_CANDIDATE_COUNT])
        if len(names) > len(displayed):
            displayed.append(f"{len(names) - len(displayed)} more")
        name = " or ".join(displayed)
        self._candidate_names[name] |= dict.fromkeys(names)
        return name

    def _find_group_name(self, finding: Finding) -> str:
        if finding.best.image in self._presumed_names:
            return self._presumed_names[finding.best.image]
        location = finding.best.image.location
        if location and (stop := self._stops.find_stop(location)):
            return stop.name
        earlier_name = finding.asset.removesuffix(_EARLIER_SUFFIX)
        is_same_directory = earlier_name in self.assets and self.assets[earlier_name].location is None
        return earlier_name if is_same_directory else earlier_name + _EARLIER_SUFFIX

    def _find_candidates(self, position: Position, image: SurveyImage) -> list[Asset]:
        """Return the assets that a finding at `position`, seen in `image`, may belong to, nearest first."""
        if position.location is None:
            return []
        uncertainty = position.uncertainty or GPS_ERROR
        neighbours = self._locator.find_within(position.location, max(MAX_ASSET_DISTANCE, uncertainty))
        if not neighbours or (len(neighbours) == 1 and neighbours[0][0] > MAX_ASSET_DISTANCE):
            return []
        nearest_distance = neighbours[0][0]
        max_distance = uncertainty if nearest_distance <= uncertainty else nearest_distance + uncertainty
        candidates = [asset for distance, asset in neighbours if distance <= max_distance]
        if position.kind == "camera" and nearest_distance > uncertainty:  # the nearest asset may be behind the camera
            in_view = [asset for _, asset in neighbours if is_in_horizontal_view(image, asset.location)]
            candidates += [asset for asset in in_view[:1] if asset not in candidates]
        return self._locator.remove_containers(candidates)

    def _presume_asset(self, image: SurveyImage, name: str) -> None:
        self.assets.setdefault(name, Asset(name))
        self._presumed_names[image] = name
        self.images[name].add(image)

    def _confirm_asset(self, image: SurveyImage, name: str) -> None:
        """Count `image` for the listed asset `name`, and no longer for the one that was presumed."""
        presumed_name = self._presumed_names.pop(image, name)
        self.images[presumed_name].discard(image)
        self.images[name].add(image)
        if not (self.images[presumed_name] or self.is_listed(presumed_name)):
            del self.assets[presumed_name]

    def _assign_image(self, image: SurveyImage) -> bool:
        """Count `image` for the assets that it shows, and return whether any asset is near it."""
        footprint = compute_footprint(image)
        intersecting_assets = self._locator.find_in_polygon(footprint) if footprint else []
        visible_assets = intersecting_assets
        if footprint and image.capture.georeference:
            visible_assets = remove_uncovered_assets(image, footprint, intersecting_assets)
        for asset in visible_assets:
            self._confirm_asset(image, asset.name)
        if visible_assets:
            return True
        location = get_rangefinder_target(image) or image.location
        neighbours = self._locator.find_within(location, MAX_ASSET_DISTANCE) if location else []
        name = neighbours[0][1].name if neighbours and not footprint else self._match_asset_by_path(image)
        self._presume_asset(image, name or NO_ASSET)
        return bool(neighbours or intersecting_assets)

    def _warn_about_unmatched_list(self, user_assets: Sequence[Asset], images: Sequence[SurveyImage]) -> None:
        located_assets = [asset for asset in user_assets if asset.location]
        locations = [image.location for image in images if image.location]
        if located_assets and locations:
            self.warnings.append(explain_unmatched_assets(located_assets, self._locator, locations, MAX_ASSET_DISTANCE))
        elif images and len(self.images[NO_ASSET]) == len(images):
            cause = "no image records a position" if located_assets else "no asset has a position"
            self.warnings.append(f"No image matches an asset: {cause}, and no directory is named after an asset.")

    def _match_asset_by_path(self, image: SurveyImage) -> str | None:
        """Return the asset named by the file or a parent directory, such as Tower 17 for `tower_017/a.jpg`."""
        path = parse_source_path(image.source)
        names = (self._names_by_tokens.get(_tokenize_name(part)) for part in (*reversed(path.parent.parts), path.stem))
        return next(filter(None, names), None)


def _tokenize_name(name: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", name.casefold()))
