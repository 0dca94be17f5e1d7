"""PDF files, written by hand so that PDFium is not checked against itself."""

import base64
import zlib


def pdf_of(*pages, extra="", forms=0):
    """A page for each text, above a red square. Each of `forms` nested forms draws the next ten times."""
    count, nested = len(pages), 4 + 2 * len(pages)
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(count))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {count}/Kids[{kids}]>>".encode()]
    objects.append(b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")

    def stream(text, keys=""):
        data = zlib.compress(text.encode())
        return f"<<{keys}/Filter/FlateDecode/Length {len(data)}>>stream\n".encode() + data + b"\nendstream"

    for index, text in enumerate(pages):
        slow = forms and index == count - 1
        uses = "<</Font<</F 3 0 R>>" + (f"/XObject<</X {nested} 0 R>>>>" if slow else ">>")
        page = f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 600]/Resources{uses}/Contents {5 + 2 * index} 0 R>>"
        lines = " ".join(f"({line}) Tj 0 -12 Td" for line in text.split("\n"))
        objects += (
            page.encode(),
            stream(f"BT /F 10 Tf 20 580 Td {lines} ET 1 0 0 rg 0 0 300 300 re f" + " /X Do" * slow),
        )
    for level in range(forms):
        keys = f"/Subtype/Form/BBox[0 0 600 600]/Resources<</XObject<</X {nested + level + 1} 0 R>>>>"
        objects.append(stream("0 0 9 9 re f" + " /X Do" * 10, keys))
    data, table = b"%PDF-1.4\n", ""
    for number, body in enumerate(objects, 1):
        table += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    size = len(objects) + 1
    end = f"xref\n0 {size}\n0000000000 65535 f \n{table}trailer<</Size {size}/Root 1 0 R{extra}>>\n"
    return data + f"{end}startxref\n{len(data)}\n%%EOF\n".encode()


def locked_pdf():
    keys = f"/Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>"
    return pdf_of("Secret", extra=f"/Encrypt<<{keys}>>/ID[<00><00>]")


def document(data, **more):
    """Anthropic's block for a PDF."""
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
    return {"type": "document", "source": source, **more}
