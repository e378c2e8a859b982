"""Builders of minimal PDF and Office files."""

import io
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl

WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONSHIP_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def build_pdf(*page_texts, is_encrypted=False):
    page_references = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(page_texts)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{page_references}] /Count {len(page_texts)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for text in page_texts:
        content = "BT /F 12 Tf 14 TL 72 720 Td " + " ".join(f"({line}) Tj T*" for line in text.splitlines()) + " ET"
        resources = "/MediaBox [0 0 612 792] /Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{source}\nendobj\n" for number, source in enumerate(objects, 1))
    encryption = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {encryption if is_encrypted else ''} >>\n%%EOF".encode()


def build_zip(members):
    with ZipFile(buffer := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_docx(body):
    return build_zip({"word/document.xml": f'<document xmlns="{WORD_NAMESPACE}"><body>{body}</body></document>'})


def build_pptx(*slide_texts):
    """The slides' file names are in the reverse of their order in the presentation."""
    numbers = range(len(slide_texts), 0, -1)
    slide_ids = "".join(f'<sldId r:id="r{number}"/>' for number in numbers)
    targets = "".join(f'<Relationship Id="r{number}" Target="slides/{number}.xml"/>' for number in numbers)
    members = {
        "ppt/presentation.xml": f'<x xmlns:r="{RELATIONSHIP_NAMESPACE}"><sldIdLst>{slide_ids}</sldIdLst></x>',
        "ppt/_rels/presentation.xml.rels": f"<Relationships>{targets}</Relationships>",
    }
    for number, text in zip(numbers, slide_texts, strict=True):
        members[f"ppt/slides/{number}.xml"] = f"<sld><p><r><t>{text}</t></r></p></sld>"
    return build_zip(members)


def build_xlsx(**cells_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, cells in cells_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for reference, value in cells.items():
            sheet[reference] = value
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()
