from PIL import ExifTags, Image

from quantpass.tools.samples import read_pictures


def test_a_phones_picture_is_turned_upright(tmp_path):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "photo.jpg", exif=tags)
    assert [picture.size for picture in read_pictures([tmp_path / "photo.jpg"], 2)] == [(30, 40)] * 2


def test_a_16_bit_picture_keeps_its_greys(tmp_path):
    Image.new("I;16", (4, 4), 100 * 257 + 50).save(tmp_path / "scan.png")
    assert read_pictures([tmp_path / "scan.png"], 1)[0].getpixel((0, 0)) == (100, 100, 100)
