from PIL import ExifTags, Image

from quantpass.tools.samples import read_pictures


def test_a_phones_picture_is_turned_upright(tmp_path):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "photo.jpg", exif=tags)
    assert [picture.size for picture in read_pictures([tmp_path / "photo.jpg"], 2)] == [(30, 40)] * 2
