import tarfile


def untar(path, folder):
    with tarfile.open(path) as archive:
        # Debian 12's own Python, 3.11.2, has no filters.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder
