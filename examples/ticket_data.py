"""Support tickets by queue. A language model wrote and labelled each, with no templates."""

_TRAINING = {
    "account": """
        I forgot my password and the reset email never comes.
        How do I change the email address on my profile?
        Locked out after too many sign-in attempts, please help
        Please delete my account and all my personal data.
        I lost my phone, so I can't get my two-factor codes.
        Someone logged in as me from another country!
        Can I merge my two accounts into one?
        my username has a typo in it, can it be changed
        Why was my profile suspended? I did nothing wrong.
        We need to make Dana the admin of our workspace.
        The verification link says it has expired.
        I signed up with Google and now want a normal password.
        Remove a former employee's access, please.
        How can I turn on two-step verification?
        I think I've been hacked, my recovery address was changed.
        Hello, I got married and would like to update my surname.
        Is it possible to reactivate the login I closed last year?
        It says no user exists with my email.
        I want a copy of the information you hold about me.
        Log me out of all my devices.
        I don't remember the answer to my security question
        Who can see my profile? I'd like it to be private.
        My colleague never received her invitation to join the team.
        Need to swap the mobile number that the login code goes to.
        Can't sign in. Wrong credentials, it says.
        How do I transfer ownership before I leave the company?
        There's an account in my name that I never created.
        Where are my backup codes?
    """,
    "billing": """
        I was charged twice this month.
        Could you send me the invoice for March?
        My card was declined but there is money on it
        I cancelled in June and you are still taking payments!
        Please add our VAT number to the receipts.
        When will the refund reach my bank?
        What is this $14.99 fee on my statement?
        I need to update my credit card, the old one expired.
        The discount code was accepted but I paid full price.
        can we switch from paying monthly to yearly
        You billed us for 12 seats and we only have 9.
        I want my money back, the trial renewed without warning.
        Our finance team needs a purchase order number on the bill.
        Why did my subscription go up by five euros?
        We are tax exempt but sales tax was added.
        I got an overdue notice for something I already paid.
        Hi, can the direct debit come out on the 15th?
        PayPal shows the payment as complete, you show it as pending.
        The amount was taken in dollars and I expected pounds.
        Stop the automatic renewal, please.
        Where do I send the wire transfer?
        My gift card balance wasn't deducted from the total.
        Only half of the refund has come through.
        Can you waive the late fee just this once?
        I downgraded but the charge stayed the same.
        Need a statement of everything we spent last year, for the auditors.
        The company name on invoice 2291 is wrong.
        I dispute the overage costs for last week.
    """,
    "bug": """
        The app crashes as soon as I open the camera.
        I get error 500 when I save a report.
        Search returns nothing, even for words I know are there
        Since the last update the screen is completely blank.
        The export button does nothing in Firefox.
        Uploads freeze at 99%.
        Dates in the calendar are off by one day.
        notifications show up three times each
        Your API times out on every second request.
        The dashboard takes two minutes to load today.
        My edits disappear when I refresh the page!
        Text overlaps the menu on my tablet.
        Sync between laptop and phone has stopped working.
        The installer fails with a missing DLL message.
        Accented letters turn into question marks in the CSV.
        Is the site down? All I see is a spinner.
        Videos play with no sound on Android 14.
        Sorting by name puts the rows in a random order.
        The desktop client uses all my memory and then hangs.
        Hi team, the link to the help page gives a 404.
        Undo deletes the whole paragraph, which can't be right.
        Thumbnails are broken in the gallery.
        Webhooks stopped firing around noon.
        The chart shows different totals from the table under it.
        Printing cuts off the right half of each page.
        It worked yesterday and now throws a null pointer exception.
        The cursor jumps to the top while I type.
        Dark mode resets itself at every restart.
    """,
    "sales": """
        We'd like a quote for 200 licences.
        Can I book a demo for my team next week?
        What is the difference between Pro and Enterprise?
        Do you offer discounts for schools or charities?
        We are evaluating vendors and have a few questions
        I'm interested in becoming a reseller in Brazil.
        Is there a free trial before we commit?
        how much would it cost for a company of fifty
        Could someone call me about a bulk purchase?
        Which plan would you recommend for a small clinic?
        We're thinking of moving from a competitor. Why choose you?
        Please send a brochure and your price list.
        Do you sell an on-premises edition?
        Our agency would like to discuss a partnership.
        I'd like to invite you to bid in our tender.
        Before I buy, does it work with Salesforce?
        We may roll this out to three more departments. Who do I talk to?
        Is there a special deal for startups?
        Hello, what are your wholesale terms?
        Can we negotiate a three-year contract?
        I met your rep at the trade fair and want to follow up.
        Looking for a solution for our 40 shops, is yours a good fit?
        Do you have case studies from other banks?
        We would like to run a pilot in the spring.
        What do I get if I go for the premium tier?
        Can we license it under our own brand?
        My boss asked me to get a proposal from you.
        Will the larger model be on sale soon? I'd take ten.
    """,
    "shipping": """
        Where is my order? It's been two weeks.
        Tracking says delivered but nothing is here.
        The box arrived crushed and soaking wet
        Can I change the delivery address? I've just moved.
        My parcel is stuck in customs.
        Only two of the three items were in the package.
        The courier left it out on the street!
        has order 5512 been dispatched yet
        I wasn't home, how do I arrange redelivery?
        You sent me somebody else's package.
        I need it by Friday, can you send it express?
        The tracking number doesn't show any movement.
        Please send a return label so I can post it back.
        Do you deliver to PO boxes?
        It was sent back to the warehouse and I don't know why.
        Hi, could the driver leave it with my neighbour?
        The estimated arrival keeps getting pushed back.
        Which carrier has my shipment?
        I ordered blue and a red one came.
        The pickup locker won't release my parcel.
        Our pallet went to the wrong depot.
        Can both orders travel together in one box?
        Nobody turned up in the delivery slot.
        DHL says they have lost it.
        The glass was shattered in transit.
        Does someone have to sign for it?
        Please hold my package until I'm back from holiday.
        Still waiting for the replacement to arrive in the mail.
    """,
}
_HELD_OUT = {
    "account": """
        New handset, and the authenticator is empty. How do I get back in?
        Erase everything you know about me, I'm leaving.
        My ex still knows my passphrase and I want him out.
        The intern should only have read permissions.
        I registered with a university address that no longer exists.
        Apparently I'm banned?? Nobody told me the reason.
        Could my display name be Sam rather than Samuel?
        Got an alert about a session in Lagos. That wasn't me.
        Our only administrator has retired and nobody else has the rights.
        typed my PIN wrong five times and now it's blocked
    """,
    "billing": """
        Two identical debits of 49.00 left my current account on Monday.
        Accounting wants proof of what we paid in Q3.
        You promised to reimburse me a fortnight ago.
        From now on use the Amex, not the Visa.
        Forty quid more than usual this time. Explain?
        A debt collector wrote to me although I owe you nothing.
        The GST on this doesn't add up.
        Could we settle the outstanding sum in instalments?
        My voucher never came off what I was charged.
        money keeps going out for a plan i ended
    """,
    "bug": """
        Tapping the gear icon throws me back to the home screen.
        Every PDF that I generate comes out as empty pages.
        Version 4.2 drains my battery in an hour.
        502 Bad Gateway, all morning.
        Dragging a card to another column makes a duplicate.
        The reminder rings an hour late since the clocks changed.
        Scrolling stutters badly in Safari.
        Photos are upside down after import.
        The filter ignores whatever I select.
        weird flickering whenever i resize the window
    """,
    "sales": """
        We're a hospital group shopping for a new supplier.
        Could somebody walk our directors through the product?
        Ballpark figure for five thousand users?
        I run a shop in Oslo and would love to stock your range.
        How do you compare with Zendesk? We decide this month.
        Any chance of a better rate if we take 300 units?
        Not a customer yet, just wondering which package suits a freelancer.
        Attached is our RFP, responses are due on 3 May.
        May we test it for a month before signing anything?
        keen to hear about your affiliate programme
    """,
    "shipping": """
        The van drove straight past my house again.
        It has been sitting in Leipzig for nine days.
        The photo shows a porch, but it isn't my porch.
        Her birthday is on Saturday. Will the present get here in time?
        I put the wrong postcode, can you redirect it?
        The carton had been opened and the charger was gone.
        FedEx left a card. Where do I collect?
        Bought a lamp on the 2nd and there's no sign of it.
        Can the sofa be brought up to the fourth floor?
        has my stuff left your building yet
    """,
}


def _labelled(queues: dict[str, str]) -> list[tuple[str, str]]:
    return [
        (line.strip(), queue)
        for queue, lines in queues.items()
        for line in lines.strip().splitlines()
    ]


QUEUES = list(_TRAINING)
TRAINING = _labelled(_TRAINING)
HELD_OUT = _labelled(_HELD_OUT)
